"""The one sealed file that holds all the containers of a call of `share`.

A container is an array of *starts*, each the offset of an item's record. An item of several
containers has one record. A list or tuple of such items is a *group*: its record is the pickle of
their starts, and its own start is negative. A dict also has an index, which is laid out like the
file of a SharedDict whose values are starts.
"""

import _thread
import array
import collections
import mmap
import os
import pickle
import weakref
from collections.abc import Callable, Iterable
from pickle import loads
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from .._base import _core, sealed_files
from .._base.descriptors import ReadableFile
from .._base.errors import OutOfSharedMemoryError
from .._base.interrupts import is_interrupt
from .._diagnostics.memory import sizes
from .._shared_list import items, mapping
from .._shared_list.file import Container
from .watch import Watch

_LEAST_REMEMBERED = 256  # remembering a shorter record would take more memory than repeating it
_LONG_RECORD = 256 << 10
_SLACK = 16 << 20
_GROWN = "its pickles would be far larger than its objects"
_HOLDS = "an item holds an object of type {}, which must not be copied"
_RESOURCES = (_thread.LockType, _thread.RLock, mmap.mmap, np.memmap)


class Unfit(Exception):
    """A container must stay as it is, for the reason given."""


class Place(NamedTuple):
    """Where a container is in the file."""

    starts: int
    length: int
    # The index's offset, and within it those that SharedDict._locate takes.
    keys: tuple[int, ...] = ()


class Store:
    def __init__(self, file: ReadableFile, populate: bool = False) -> None:
        self.file = file
        size = os.fstat(file.fd).st_size
        self.data = memoryview(_core.PrivateMapping(file.fd, 0, size, populate=populate))
        self.watch = Watch(file)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.file,)

    def load(self, start: int) -> Any:
        if start > 0:
            return loads(self.data[start:])  # Unpickling stops at the record's end by itself.
        group = loads(self.data[-start:])
        return type(group)(map(self.load, group))

    def read(self, start: int, name: str) -> Any:
        """Load an item for the program, from the container of that name."""
        item = loads(self.data[start:]) if start > 0 else self.load(start)
        watch = self.watch
        watch.unwatched -= 1
        if watch.unwatched < 0:
            watch.note(item, name)
        return item


class Builder:
    """Writes containers. Their items must stay alive meanwhile, since it knows them by id."""

    def __init__(self, writer: sealed_files.Writer) -> None:
        self._writer = writer
        self._known: dict[int, int] = {}
        self._reducers = _Reducers()
        writer.write(b"\0")  # so that no start is zero

    def add(self, container: Any, sample: sizes.Sample) -> Place:
        """Raises Unfit, and then leaves nothing of the container in the file."""
        began, known = self._writer.size, len(self._known)
        try:
            to_record = items.recorder(self._reducers)
            self._try(sample, to_record)
            starts = self._write_items(sizes.values(container), to_record, 3 * sample.size + _SLACK)
            place = Place(self._writer.size, len(starts))
            self._writer.write(starts)
            if isinstance(container, dict):
                place = place._replace(keys=self._write_index(container, starts))
        except Exception as error:  # pickling runs the program's code, which may raise anything
            if isinstance(error, OutOfSharedMemoryError | MemoryError) or is_interrupt(error):
                raise
            self._writer.rewind(began)
            while len(self._known) > known:
                self._known.popitem()
            cause = str(error) if type(error) is Unfit else f"an item cannot be stored: {error}"
            raise Unfit(cause) from None
        return place

    def _try(self, sample: sizes.Sample, to_record: Callable[[object], bytes]) -> None:
        room = sum(2 * each.size + 256 for each in sample.measured)
        for item in sample.items:
            if (room := room - len(record := to_record(item))) < 0:
                raise Unfit(_GROWN)
            loads(record)

    def _write_items(
        self, values: Iterable[Any], to_record: Callable[[object], bytes], room: int
    ) -> "array.array[int]":
        starts, known, writer = array.array("q"), self._known, self._writer
        end = writer.size + room
        for item in values:
            start, kind = known.get(id(item)), type(item)
            if start is None:
                if kind is str or kind is int or kind is float:
                    start, record = writer.size, pickle.dumps(item, 3)
                elif (kind is list or kind is tuple) and item and id(item[0]) in known:
                    group = kind(self._write_items(item, to_record, room))
                    start, record = -writer.size, pickle.dumps(group)
                else:
                    start, record = writer.size, to_record(item)
                if len(record) >= _LEAST_REMEMBERED:
                    known[id(item)] = start
                    if writer.size + len(record) > end:
                        raise Unfit(_GROWN)
                    if len(record) > _LONG_RECORD and sizes.weight(item) >= sizes.HEAVIEST:
                        raise Unfit("one of its items is a table, or refers to one")
                writer.write(record)
            starts.append(start)
        return starts

    def _write_index(self, keys: Iterable[object], starts: Iterable[int]) -> tuple[int, ...]:
        writer, began = self._writer, self._writer.size
        ends = collections.deque([0], maxlen=4)
        pairs = zip(keys, (pickle.dumps(start, 3) for start in starts), strict=True)
        try:
            for record in mapping.records(pairs, b""):
                writer.write(record)
                ends.append(writer.size - began)
        except TypeError:
            raise Unfit(
                "its keys are not all integers, strings, bytes or tuples of those"
            ) from None
        return began, *ends


class _Reducers(items.Reducers):
    """Refuses what a copy could not stand for, even where it can be pickled."""

    def choose(self, kind: type) -> items.Reducer:
        if kind is object or issubclass(kind, Dataset | Container) or _is_resource(kind):
            raise Unfit(_HOLDS.format(kind.__name__))
        reducer = super().choose(kind)
        if issubclass(kind, torch.Tensor):
            return lambda tensor: reducer(_if_private(tensor))
        if issubclass(kind, np.ndarray) or not hasattr(kind, "__getstate__"):
            return reducer
        is_default = kind.__getstate__ is getattr(object, "__getstate__", None)
        return reducer if is_default else lambda value: reducer(_if_self_contained(value))


def _is_resource(kind: type) -> bool:
    """Files have a finalizer, and so has whatever would remove or close something as it goes."""
    is_resource = hasattr(kind, "__del__") or issubclass(kind, (*_RESOURCES, weakref.finalize))
    return is_resource and not issubclass(kind, torch.TypedStorage | torch.UntypedStorage)


def _if_private(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu or tensor.requires_grad:
        raise Unfit("an item holds a tensor that is on a device, or that requires a gradient")
    if tensor.layout is torch.strided and tensor.untyped_storage().is_shared():
        raise Unfit("an item holds a shared tensor, whose copy would not show later writes")
    return tensor


def _if_self_contained(value: object) -> object:
    """A ``__getstate__`` may leave a file out, which every read would then open anew."""
    for kind in map(type, getattr(value, "__dict__", {}).values()):
        if _is_resource(kind):
            raise Unfit(_HOLDS.format(kind.__name__))
    return value
