"""Finding the parts of a dataset, each with the expression that leads to it.

None of the program's code runs: objects are opened with the built-in types' own methods, and an
attribute is read only through a descriptor that the interpreter made.
"""

import collections
import contextlib
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

Path = tuple["Path | None", str, object]  # the path before, a step's format, and its key

_LEAVES = (str, bytes, int, float, type, types.ModuleType, types.FunctionType)
_STEPS = {
    list: "[{}]",
    tuple: "[{}]",
    collections.deque: "[{}]",
}
_STEPS |= dict.fromkeys((set, frozenset), "{{...}}")
_LONGEST_STEP = 60


def walk(
    roots: dict[str, object],
    most_items: int | None = None,
    may_open: Callable[[object], bool] = lambda _: True,
) -> Iterator[tuple[Path, object]]:
    """Each object once, the nearest first. Of a container, only `most_items` are followed."""
    ahead = collections.deque[tuple[Path, object]](
        ((None, "{}", name), value) for name, value in roots.items()
    )
    seen: dict[int, object] = {}
    readers: dict[int, list[tuple[str, Any]]] = {}  # by a class's id, since its hash may be a hook
    while ahead:
        path, value = ahead.popleft()
        if id(value) in seen:
            continue
        yield path, value
        if not issubclass(type(value), _LEAVES):
            seen[id(value)] = value
            if may_open(value):
                items = itertools.islice(_items(value, most_items), most_items)
                parts = itertools.chain(_attributes(value, readers), items)
                ahead.extend(((path, step, key), part) for step, key, part in parts)


def spell(path: Path | None) -> str:
    steps = []
    while path is not None:
        path, step, key = path
        is_simple = type(key) is str or type(key) is int
        steps.append(step.format(key)[:_LONGEST_STEP] if is_simple else "[...]")
    return "".join(reversed(steps))


def _items(value: Any, most: int | None) -> Iterator[tuple[str, object, object]]:
    """Each list is made in one step of the interpreter, since another thread may be adding."""
    kind = type(value)
    if issubclass(kind, dict):
        pairs = list(itertools.islice(dict.items(value), most))
        yield from (("[{!r}]", key, item) for key, item in pairs)
        yield from ((".keys()", "", key) for key, _ in pairs)
    for base, step in _STEPS.items():
        if issubclass(kind, base):
            items = list(itertools.islice(base.__iter__(value), most))
            yield from ((step, index, item) for index, item in enumerate(items))
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and value.dtype == object:
        yield from ((".flat[{}]", *each) for each in enumerate(value.flat))


def _attributes(value: object, known: dict[int, Any]) -> Iterator[tuple[str, object, object]]:
    if id(type(value)) not in known:
        known[id(type(value))] = _readers_of(type(value))
    for name, reader in known[id(type(value))]:
        with contextlib.suppress(AttributeError, TypeError):  # It is unset, or another class's.
            part = reader.__get__(value)
            pairs = list(dict.items(part)) if name == "__dict__" else [(name, part)]
            yield from ((".{}", *pair) for pair in pairs)


def _readers_of(kind: type) -> list[tuple[str, Any]]:
    return [
        (name, reader)
        for owner in vars(type)["__mro__"].__get__(kind)[:-1]
        for name, reader in list(vars(type)["__dict__"].__get__(owner).items())
        if type(reader) is types.MemberDescriptorType
        or (type(reader) is types.GetSetDescriptorType and name == "__dict__")
    ]
