"""Finding a dataset's largest lists and dicts, for the warnings about memory.

None of the program's code runs: objects are opened with the built-in types' own methods, and an
attribute is read only through a descriptor that the interpreter made.
"""

import collections
import contextlib
import itertools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_FEWEST_ITEMS = 10_000
_MOST_NAMED = 3
_MOST_VISITED = 5000
_MOST_OPENED = 64  # items of a small list or dict, such as a ConcatDataset's parts
_CURES: dict[type, str] = {dict: "SharedDict", list: "SharedList", tuple: "SharedList"}
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType)


class Container(NamedTuple):
    items: int
    path: str
    kind: type

    def __str__(self) -> str:
        what = f"a {self.kind.__name__} of {self.items:,} items"
        return f"`{self.path}`, {what}: use `shmpool.{_CURES[self.kind]}`"


def describe(dataset: object) -> str:
    """A sentence that names the largest containers and their cures, or nothing."""
    found = largest(dataset)
    return f"The dataset's largest containers: {'; '.join(map(str, found))}." if found else ""


def largest(dataset: object) -> list[Container]:
    """The nearest objects are looked at first, and only a few thousand in all."""
    found, seen = [], {id(dataset): dataset}
    waiting = collections.deque([("dataset", dataset)])
    while waiting:
        path, value = waiting.popleft()
        kind: Any = next((each for each in _CURES if issubclass(type(value), each)), None)
        if kind is not None and (count := kind.__len__(value)) >= _FEWEST_ITEMS:
            found.append(Container(count, path, kind))
            continue
        for step, part in itertools.chain(_attributes(value), _items(value, kind)):
            is_new = id(part) not in seen and len(seen) < _MOST_VISITED
            if is_new and not issubclass(type(part), _NOT_DATA):
                seen[id(part)] = part
                waiting.append((path + step, part))
    return sorted(found, key=lambda each: -each.items)[:_MOST_NAMED]


def _attributes(value: object) -> Iterator[tuple[str, object]]:
    for owner in type.__dict__["__mro__"].__get__(type(value)):
        members = type.__dict__["__dict__"].__get__(owner)
        attributes: Any = _read(members.get("__dict__"), value)
        if issubclass(type(attributes), dict):
            pairs = list(dict.items(attributes))
            yield from ((f".{name}", part) for name, part in pairs if type(name) is str)
        if "__slots__" in members:
            for name, reader in list(members.items()):
                if type(reader) is types.MemberDescriptorType:
                    yield f".{name}", _read(reader, value)


def _read(reader: Any, value: object) -> object:
    kind = type(reader)
    if kind is types.GetSetDescriptorType or kind is types.MemberDescriptorType:
        with contextlib.suppress(AttributeError, TypeError):  # It is unset, or another class's.
            return reader.__get__(value)
    return None


def _items(value: Any, kind: Any) -> Iterator[tuple[str, object]]:
    if kind is not None:
        pairs = dict.items(value) if kind is dict else enumerate(kind.__iter__(value))
        for key, part in list(itertools.islice(pairs, _MOST_OPENED)):
            yield (f"[{key!r}]" if type(key) is str or type(key) is int else "[...]"), part
