"""How large a container's items are, judged by a sample. None of the program's code runs."""

import collections
import gc
import sys
from typing import Any, NamedTuple

from .. import parts

SAMPLED = 128
FEWEST_ITEMS = 64  # of a container that is worth a sample
HEAVIEST = 32_000  # an item's weight is not counted further

_NUMBERS = frozenset(map(id, (int, float, bool, type(None))))
_BUILT_IN = frozenset(map(id, (str, bytes, bytearray, list, tuple, dict, set, frozenset)))
_TENSOR_BYTES = 400  # in C++, beside its elements


class Item(NamedTuple):
    size: int  # the bytes of the objects that are its alone
    weight: float  # how many objects reading it would make. A number counts for a sixteenth.


class Sample(NamedTuple):
    items: list[Any]  # each once, however often it is in the container
    measured: list[Item]
    common: dict[int, Any]  # by id, what several of the items refer to
    size: int  # of the whole container


def length(value: Any) -> int:
    """That of a built-in container, of a subclass of one or of an array of objects. Otherwise 0."""
    for kind in (list, tuple, dict, set, frozenset, collections.deque):
        if issubclass(type(value), kind):
            return kind.__len__(value)
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return value.size if is_array and value.dtype == object else 0


def sample(container: Any) -> Sample:
    """`container` must have a `length`."""
    count = length(container)
    taken = parts.spread(values(container), count, SAMPLED)
    items = list({id(item): item for item in taken}.values())
    common: dict[int, Any] = {}
    seen: dict[int, Any] = {}
    for item in items:
        _measure(item, seen, common)
    # Again, since the first item to refer to something common was charged for it.
    measured = [_measure(item, dict(common), {}) for item in items]
    size = sum(each.size for each in measured)
    if issubclass(type(container), dict):
        size += sum(map(_size_of, parts.spread(dict.keys(container), count, SAMPLED)))
    return Sample(items, measured, common, _size_of(container) + size * count // len(taken))


def weight(value: object) -> float:
    return _measure(value, {}, {}).weight


def values(container: Any) -> Any:
    if issubclass(type(container), dict):
        return dict.values(container)
    for kind in (list, tuple, set, frozenset, collections.deque):
        if issubclass(type(container), kind):
            return kind.__iter__(container)
    return container.flat


def _measure(item: Any, seen: dict[int, Any], common: dict[int, Any]) -> Item:
    size, weight, ahead = 0, 0.0, [item]
    while ahead and weight < HEAVIEST:
        value = ahead.pop()
        kind = type(value)
        if id(kind) in _NUMBERS:
            is_cached = kind is not float and -5 <= (value or 0) <= 256
            size, weight = size + 32 * (not is_cached), weight + 1 / 16
        elif id(value) in seen:
            common[id(value)] = value
        elif issubclass(kind, str | bytes) or not issubclass(kind, parts.LEAVES):
            seen[id(value)] = value
            size, weight = size + _size_of(value), weight + 1
            ahead += gc.get_referents(value)
    return Item(size, weight)


def _size_of(value: Any) -> int:
    """A view counts its elements only if it sees most of an allocation of the program's own."""
    kind, torch, numpy = type(value), sys.modules.get("torch"), sys.modules.get("numpy")
    if id(kind) in _BUILT_IN:
        return sys.getsizeof(value)
    if numpy and kind is numpy.ndarray:
        is_whole = (
            type(value.base) is bytes
            or type(value.base) is bytearray
            or (type(value.base) is kind and value.base.nbytes <= 2 * value.nbytes)
        )
        return sys.getsizeof(value) + is_whole * int(value.nbytes)
    if torch and issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            is_dense = value.layout is torch.strided and not value.is_nested
            stored = value.untyped_storage().nbytes() if is_dense else 0
            return _TENSOR_BYTES + (stored if stored and stored <= 2 * value.nbytes else 0)
    base = next(each for each in (str, bytes, dict, list, object) if issubclass(kind, each))
    return int(base.__sizeof__(value)) + 32
