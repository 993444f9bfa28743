"""Saying which part of a dataset could not be pickled."""

import collections
import functools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

_NAMES = {"init_fn": "worker_init_fn"}  # as the user knows it
_LEAVES = (str, bytes, int, float, type, types.ModuleType, types.FunctionType)
_LONGEST_KEY = 60

Path = tuple["Path | None", str, object]  # the path before, a step's format, and its key


def explain(error: Exception, part: object, arguments: dict[str, Any]) -> None:
    """Add to the text of an error that was raised while `part` was being pickled."""
    found = _find(part, arguments)
    if found is None:
        where = f"{_describe(part)} that a __getstate__ or a __reduce__ returned"
    else:
        part, where = found[1], f"{_spell(found[0])}, {_describe(found[1])}"
    words = (
        f"shmpool: the loader could not pickle {where}. Its workers need a pickle, because they"
        " start by spawn or by forkserver, which is the default since Python 3.14."
        f" {_remedy(part)} Or pass multiprocessing_context='fork' to the loader."
    )
    if len(error.args) == 1 and type(error.args[0]) is str and str(error) == error.args[0]:
        error.args = (f"{error}\n{words}",)
    elif not error.args:
        error.args = (words,)
    else:
        vars(error).setdefault("__notes__", []).append(words)


def _describe(part: object) -> str:
    if isinstance(part, types.FunctionType):
        code = part.__code__
        return f"the function {part.__qualname__} ({code.co_filename}, line {code.co_firstlineno})"
    if isinstance(part, type):
        return f"the class {part.__qualname__}"
    return f"an object of type {type(part).__qualname__}"


def _remedy(part: object) -> str:
    if isinstance(part, types.FunctionType):
        return "Use a function from the top level of a module, or a functools.partial of one."
    if "<locals>" in (part if isinstance(part, type) else type(part)).__qualname__:
        return "Define its class at the top level of a module."
    return "Leave it out in __getstate__, and make it in each worker, as in a worker_init_fn."


def _find(part: object, arguments: dict[str, Any]) -> tuple[Path, object] | None:
    """The shortest path to it, or else to an object of which it is the class."""
    ahead: collections.deque[tuple[Path, object]] = collections.deque(
        ((None, "{}", _NAMES.get(name, name)), value) for name, value in arguments.items()
    )
    seen = set()
    while ahead:
        path, value = ahead.popleft()
        if value is part or type(value) is part:
            return path, value
        if not issubclass(type(value), _LEAVES) and id(value) not in seen:
            seen.add(id(value))
            ahead.extend(((path, step, key), inner) for step, key, inner in _contents(value))
    return None


def _contents(value: Any) -> Iterator[tuple[str, object, object]]:
    """This runs none of the program's code."""
    kind: Any = type(value)
    if issubclass(kind, dict):
        for key, item in list(dict.items(value)):
            yield "[{!r}]", key, item
            yield ".keys()", None, key
    for base in (list, tuple, collections.deque, set, frozenset):
        if issubclass(kind, base):
            for index, item in enumerate(list(base.__iter__(value))):
                yield "{{...}}" if base in (set, frozenset) else "[{}]", index, item
    if kind is np.ndarray and value.dtype == object:
        yield from ((".flat[{}]", *each) for each in enumerate(value.flat))
    if kind is types.MethodType:
        yield ".{}", "__self__", value.__self__
    for name, slot in _slots(kind):
        try:
            inner = slot.__get__(value)
        except AttributeError:  # it has not been set
            continue
        if name == "__dict__":
            yield from ((".{}", key, item) for key, item in list(inner.items()))
        else:
            yield ".{}", name, inner


@functools.lru_cache
def _slots(kind: Any) -> list[tuple[str, Any]]:
    found = {
        name: slot
        for base in kind.__mro__
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
        or (name == "__dict__" and type(slot) is types.GetSetDescriptorType)
    }
    return list(found.items())


def _spell(path: Path | None) -> str:
    steps = []
    while path is not None:
        path, step, key = path
        steps.append(step.format(key)[:_LONGEST_KEY])
    return "".join(reversed(steps))
