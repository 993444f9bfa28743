"""Finding the parts of a dataset, each with the expression that leads to it.

None of the program's code runs: objects are opened with the built-in types' own methods, and an
attribute is read only through a descriptor that the interpreter made.
"""

import collections
import contextlib
import enum
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

LEAVES = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, enum.Enum)
_ATOMS = frozenset(map(id, (str, bytes, int, float, bool, types.NoneType)))
_STEPS: dict[Any, str] = dict.fromkeys((list, tuple, collections.deque), "[{}]")
_STEPS |= dict.fromkeys((set, frozenset), "{{...}}")
_LONGEST_STEP = 60


class Path(NamedTuple):
    """A reference, and the way to the object that holds it."""

    before: "Path | None"
    holder: Any
    step: str  # a format for the key
    key: Any
    reader: Any = None  # for an attribute: the descriptor of its slot, or of the holder's __dict__


def walk(
    roots: dict[str, object], most_items: Callable[[object], int | None] = lambda _: None
) -> Iterator[tuple[Path, object]]:
    """Every reference, the nearest first, except to items that are numbers or strings.

    An object is opened once, after its first reference has been given. `most_items` then says how
    many of its items to follow, evenly spread. None is all, and 0 leaves out its attributes too.
    """
    ahead = collections.deque((Path(None, roots, "{}", name), roots[name]) for name in roots)
    seen: dict[int, object] = {}
    readers: dict[int, list[tuple[str, Any]]] = {}  # by a class's id, since its hash may be a hook
    while ahead:
        path, value = ahead.popleft()
        yield path, value
        if id(value) not in seen and not issubclass(type(value), LEAVES):
            seen[id(value)] = value
            if (most := most_items(value)) != 0:
                items = (each for each in _items(value, most) if id(type(each[0])) not in _ATOMS)
                for part, *step in itertools.chain(_attributes(value, readers), items):
                    ahead.append((Path(path, value, *step), part))


def spell(path: Path | None, with_keys: bool = True) -> str:
    """Without keys, the same attribute of each item of a container is spelled the same."""
    steps = []
    while path is not None:
        path, _, step, key, _ = path
        is_simple = (type(key) is str or type(key) is int) and (
            with_keys or not step.startswith("[")
        )
        steps.append(step.format(key)[:_LONGEST_STEP] if is_simple else "[...]")
    return "".join(reversed(steps))


def spread(items: Iterable[T], count: int, most: int | None) -> list[T]:
    """The list is made in one step of the interpreter, since another thread may be adding."""
    # An odd stride, so that it does not fall in with items that alternate.
    stride = 1 if most is None or count <= most else -(-count // most) | 1
    return list(itertools.islice(items, 0, None, stride))


def _items(value: Any, most: int | None) -> Iterator[tuple[Any, ...]]:
    """Each with the last fields of its path, as in `_attributes`."""
    kind = type(value)
    if issubclass(kind, dict):
        pairs = spread(dict.items(value), dict.__len__(value), most)
        yield from ((item, "[{!r}]", key) for key, item in pairs)
        yield from ((key, ".keys()", "") for key, _ in pairs)
    for base, step in _STEPS.items():
        if issubclass(kind, base):
            pairs = spread(enumerate(base.__iter__(value)), base.__len__(value), most)
            yield from ((item, step, number) for number, item in pairs)
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and value.dtype == object:
        pairs = spread(enumerate(value.flat), value.size, most)
        yield from ((item, ".flat[{}]", number) for number, item in pairs)
    pandas: Any = sys.modules.get("pandas")
    if kind is getattr(pandas, "DataFrame", None) or kind is getattr(pandas, "Series", None):
        # Its arrays lie in compiled objects, which have no attributes to walk.
        blocks = getattr(vars(value).get("_mgr"), "blocks", ())
        yield from ((block.values, ".values", "") for block in blocks)


def _attributes(value: object, known: dict[int, Any]) -> Iterator[tuple[Any, ...]]:
    if id(type(value)) not in known:
        known[id(type(value))] = _readers_of(type(value))
    for name, reader in known[id(type(value))]:
        with contextlib.suppress(AttributeError, TypeError):  # It is unset, or another class's.
            part = reader.__get__(value)
            pairs = list(dict.items(part)) if name == "__dict__" else [(name, part)]
            yield from ((each, ".{}", key, reader) for key, each in pairs)


def _readers_of(kind: type) -> list[tuple[str, Any]]:
    return [
        (name, reader)
        for owner in vars(type)["__mro__"].__get__(kind)[:-1]
        for name, reader in list(vars(type)["__dict__"].__get__(owner).items())
        if type(reader) is types.MemberDescriptorType
        or (type(reader) is types.GetSetDescriptorType and name == "__dict__")
    ]
