"""The public class, and its two ways of being pickled: by handle and by value."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pickle import loads
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np
import numpy.typing as npt
import torch

from .._base.descriptors import ReadableFile
from . import file, items, ranks

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_NAME = "SharedList"


class SharedList(file.Container, Sequence[T_co]):
    """A read-only list of picklable items, of which all processes share one copy.

    Workers slowly copy an ordinary list, because reading an object writes its reference count.
    This one keeps its items pickled in shared memory, and each read returns a new object.

    Raises:
        OutOfSharedMemoryError: The items do not fit in memory.
        pickle.PicklingError: An item cannot be pickled.
        TypeError: It is given a mapping, a string or a data frame.
    """

    __module__ = "shmpool"
    __slots__ = ("_ends", "_rows", "_starts")

    def __init__(self, iterable: Iterable[T_co] = ()) -> None:
        self._open(file.of(_records_of(iterable), _NAME), populate=True)

    @classmethod
    def once_per_node(cls, build: Callable[[], Iterable[T]]) -> "SharedList[T]":
        """Run ``build()`` in one rank on each machine, and give every rank there its items.

        Every rank of the default process group must call this. Without a group it is
        ``SharedList(build())``.

        Raises:
            RuntimeError: Another rank raised or died. A rank that raises gets its own exception.
        """
        load: Callable[..., SharedList[Any]] = functools.partial(file.opened, cls)
        return ranks.build_once(build, _records_of, load, f"{_NAME}.once_per_node")

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> T_co: ...
    @overload
    def __getitem__(self, index: slice) -> "SharedList[T_co]": ...
    @overload
    def __getitem__(self, index: list[int] | npt.NDArray[np.integer[Any]]) -> list[T_co]: ...
    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int and getattr(index, "ndim", 0) != 0:
            return self._select(index)  # a tensor of one element would pass for an integer
        try:
            # Unpickling stops at the record's end by itself, which saves looking that up.
            record = self._data[self._starts[index] :]
        except (IndexError, NotImplementedError, TypeError):
            pass
        else:
            return loads(record)
        return self._select(index)

    def __iter__(self) -> Iterator[T_co]:
        return map(loads, self._records())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | SharedList):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_packed, (type(self), [*items.pack(map(bytes, self._records()))]), vars(self)

    def _open(self, descriptor: ReadableFile, populate: bool) -> None:
        self._file = descriptor
        self._data, offsets = file.read(descriptor, populate)
        self._starts, self._ends = offsets[:-1], offsets[1:]
        self._rows = range(len(self._starts))  # which of the file's records are in this list

    def _by_handle(self) -> tuple[Any, ...]:
        return _from_handle, (type(self), self._file, self._rows), vars(self)

    def _records(self) -> Iterator[memoryview]:
        return (self._data[start:end] for start, end in zip(self._starts, self._ends, strict=True))

    def _take(self, source: "SharedList[Any]", part: slice) -> None:
        self._file, self._data = source._file, source._data
        self._starts, self._ends = source._starts[part], source._ends[part]
        self._rows = source._rows[part]

    def _select(self, index: Any) -> Any:
        """All that `__getitem__` does besides reading one item."""
        if isinstance(index, slice):
            part = type(self).__new__(type(self))
            part._take(self, index)
            vars(part).update(vars(self))
            return part
        if isinstance(index, np.ndarray | torch.Tensor):
            index = index.tolist()
        if isinstance(index, list):
            if not any(isinstance(each, bool | np.bool_) for each in index):
                return [self[each] for each in index]
            raise TypeError("SharedList takes no mask as an index; use numpy.flatnonzero(mask)")
        if isinstance(index, SupportsIndex):
            raise IndexError(f"index {index} is out of range for a SharedList of {len(self)} items")
        raise TypeError(
            "SharedList indices must be integers, slices, or lists or arrays of integers, not"
            f" {type(index).__name__}"
        )


def _records_of(source: Iterable[object]) -> Iterator[bytes]:
    if (loss := _loss_in_iterating(source)) is not None:
        raise TypeError(f"shmpool: a SharedList of a {type(source).__name__} would hold {loss}.")
    to_record = items.recorder(items.Reducers())
    return (items.checked(to_record, item, place, _NAME) for place, item in enumerate(source))


def _loss_in_iterating(source: object) -> str | None:
    if isinstance(source, Mapping):
        return "only its keys. Use shmpool.SharedDict, or pass its keys(), values() or items()"
    if isinstance(source, str):
        return "its single characters. Pass a list of strings, such as text.splitlines()"
    # By name, which covers pandas, Polars and their like without importing any of them.
    if any(kind.__name__ == "DataFrame" for kind in type(source).__mro__):
        return 'its columns, not its rows. Pass the rows, such as frame.to_dict("records")'
    return None


def _from_records(cls: type[SharedList[Any]], records: Iterable[bytes]) -> SharedList[Any]:
    """Saved lists refer to this function by name."""
    return file.opened(cls, file.of(records, _NAME))


def _from_packed(cls: type[SharedList[Any]], texts: list[str]) -> SharedList[Any]:
    """Saved lists refer to this function by name."""
    return _from_records(cls, items.unpack(texts))


def _from_handle(
    cls: type[SharedList[Any]], received: ReadableFile, rows: range
) -> SharedList[Any]:
    made = file.opened(cls, received, populate=False)
    # A range that runs backwards to the first row stops below 0, where a slice would wrap around.
    part = slice(rows.start, rows.stop if rows.stop >= 0 else None, rows.step) if rows else slice(0)
    made._take(made, part)
    return made
