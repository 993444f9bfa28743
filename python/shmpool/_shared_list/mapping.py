"""The public mapping, and its two ways of being pickled: by handle and by value.

Its file has two records for each pair: the encoded key with the value's pickle, and the key's
pickle. The last three records are the default's pickle, which may be empty, the offsets of the
distinct keys' pickles in order, and the hash table of keys.py.
"""

import array
import bisect
import collections
import functools
import itertools
import pickle
import reprlib
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from pickle import loads
from typing import Any, TypeVar

from .._base.descriptors import ReadableFile
from . import file, items, keys, ranks

K = TypeVar("K")
V = TypeVar("V")
V_co = TypeVar("V_co", covariant=True)

_NAME = "SharedDict"
_KEY_PROTOCOL = 3  # the later ones add a frame, which is longer than most keys


class SharedDict(file.Container, Mapping[K, V_co]):
    """A read-only dict of picklable values, of which all processes share one copy.

    It is made from a mapping or from pairs, and keeps their order. Keys are integers, strings,
    bytes and tuples of those. Each read returns a new object. Made from a ``defaultdict`` or a
    ``Counter``, it gives the default for a missing key, and does not add the key.

    Raises:
        OutOfSharedMemoryError: The items do not fit in memory.
        pickle.PicklingError: A value cannot be pickled.
        TypeError: A key is of another type.
    """

    __module__ = "shmpool"
    __slots__ = ("_default", "_key_starts", "_offsets", "_table")

    def __init__(self, source: Mapping[K, V_co] | Iterable[tuple[K, V_co]] = ()) -> None:
        self._open(file.of(_records_of(source), _NAME), populate=True)

    @classmethod
    def once_per_node(
        cls, build: Callable[[], Mapping[K, V] | Iterable[tuple[K, V]]]
    ) -> "SharedDict[K, V]":
        """Run ``build()`` in one rank on each machine, and give every rank there its items.

        Every rank of the default process group must call this. Without a group it is
        ``SharedDict(build())``.

        Raises:
            RuntimeError: Another rank raised or died. A rank that raises gets its own exception.
        """
        load: Callable[..., SharedDict[Any, Any]] = functools.partial(file.opened, cls)
        return ranks.build_once(build, _records_of, load, f"{_NAME}.once_per_node")

    def __len__(self) -> int:
        return len(self._key_starts)

    def __getitem__(self, key: K) -> V_co:
        if start := self._find(key):  # Unpickling stops at the record's end by itself.
            return loads(self._data[start:])  # type: ignore[no-any-return]
        if not self._default:
            raise KeyError(key)
        return loads(self._default)  # type: ignore[no-any-return]

    def __contains__(self, key: object) -> bool:
        return self._find(key) != 0

    def get(self, key: K, default: Any = None) -> Any:
        start = self._find(key)
        return loads(self._data[start:]) if start else default

    def __iter__(self) -> Iterator[K]:
        return (loads(self._data[start:]) for start in self._key_starts)

    def __reversed__(self) -> Iterator[K]:
        return (loads(self._data[start:]) for start in self._key_starts[::-1])

    def items(self) -> ItemsView[K, V_co]:
        return Items(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # The table is left out, so that a saved dict does not depend on how keys are hashed.
        pickles = [*items.pack(map(self._pickle_at, self._key_starts))]
        values = [*items.pack(map(self._pickle_at, map(self._find, self)))]
        return _from_packed, (type(self), pickles, values, bytes(self._default)), vars(self)

    def _open(self, descriptor: ReadableFile, populate: bool) -> None:
        self._file = descriptor
        self._data, self._offsets = file.read(descriptor, populate)
        self._locate(*self._offsets[-4:])

    def _locate(self, default: int, key_starts: int, table: int, end: int) -> None:
        """Takes the offsets of the last three records, and of their end."""
        self._default = self._data[default:key_starts]
        self._key_starts = self._data[key_starts:table].cast("Q")
        self._table = self._data[table:end].cast("Q")

    def _find(self, key: object) -> int:
        """Where the value's pickle starts, or zero."""
        encoded = keys.encode(key)
        start = encoded and self._table[keys.probe(self._table, self._data, encoded)]
        return start + len(encoded) if start else 0

    def _pickle_at(self, start: int) -> bytes:
        return bytes(self._data[start : self._offsets[bisect.bisect_right(self._offsets, start)]])


class Items(ItemsView[K, V_co]):
    """The inherited test would take a missing key's default for its value."""

    _mapping: Mapping[K, V_co]

    def __contains__(self, item: Any) -> bool:
        is_pair = isinstance(item, tuple) and len(item) == 2
        return is_pair and item[0] in self._mapping and super().__contains__(item)


def _records_of(source: Any) -> Iterator[bytes]:
    pairs = source.items() if hasattr(source, "items") else source
    return records(_pickle_values(pairs), _default_of(source))


def _pickle_values(pairs: Iterable[Any]) -> Iterator[tuple[object, bytes]]:
    to_record = items.recorder(items.Reducers())
    for position, pair in enumerate(pairs):
        try:
            key, value = pair
        except (TypeError, ValueError):
            raise TypeError(
                f"shmpool: a SharedDict is made from a mapping or from (key, value) pairs, and item"
                f" {position} is {reprlib.repr(pair)}. For a list, use SharedList."
            ) from None
        yield key, items.checked(to_record, value, position, _NAME)


def _default_of(source: object) -> bytes:
    """The default is made once and stored, since its factory is often a lambda."""
    if isinstance(source, SharedDict) and not isinstance(source, dict):
        return bytes(source._default)
    if isinstance(source, collections.defaultdict) and source.default_factory is not None:
        to_record = items.recorder(items.Reducers())
        return items.checked(to_record, source.default_factory(), "for missing keys", _NAME)
    return pickle.dumps(0) if isinstance(source, collections.Counter) else b""


def records(pairs: Iterable[tuple[object, bytes]], default: bytes) -> Iterator[bytes]:
    """Those of a file, from each key and its value's pickle."""
    # The keys wait in a few arrays, since an object for each would take several times the memory.
    encodings, edges, offsets = bytearray(1), array.array("Q", [1]), array.array("Q", [1])
    yield b"\0"  # so that no offset is zero
    for key, value in pairs:
        if not (encoded := keys.encode(key, storing=True)):
            raise TypeError(
                f"shmpool could not store the key {reprlib.repr(key)}, a {type(key).__name__}, in a"
                " SharedDict. Its keys must be integers, strings, bytes or tuples of those."
            )
        encodings += encoded
        edges.append(len(encodings))
        for record in (encoded + value, pickle.dumps(key, _KEY_PROTOCOL)):
            offsets.append(offsets[-1] + len(record))
            yield record
    # The two tables have each key in the same slot. One leads into `encodings`, one into the file.
    key_starts, slots = array.array("Q"), array.array("Q", [0]) * (2 * len(edges))
    table = slots[:]
    for number, (start, end) in enumerate(itertools.pairwise(edges)):
        index = keys.probe(slots, encodings, encodings[start:end])
        if not slots[index]:
            key_starts.append(offsets[2 * number + 1])
        slots[index], table[index] = start, offsets[2 * number]
    del encodings, edges, offsets, slots
    yield from (default, key_starts.tobytes(), table.tobytes())


def _from_pickles(
    cls: type[SharedDict[Any, Any]],
    pickled_keys: Iterable[bytes],
    values: Iterable[bytes],
    default: bytes,
) -> SharedDict[Any, Any]:
    """Saved dicts refer to this function by name."""
    pairs = zip(map(loads, pickled_keys), values, strict=True)
    return file.opened(cls, file.of(records(pairs, default), _NAME))


def _from_packed(
    cls: type[SharedDict[Any, Any]], pickled_keys: list[str], values: list[str], default: bytes
) -> SharedDict[Any, Any]:
    """Saved dicts refer to this function by name."""
    return _from_pickles(cls, items.unpack(pickled_keys), items.unpack(values), default)
