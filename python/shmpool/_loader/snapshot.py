"""A dataset that is pickled once, for all the workers that are not forks of their trainer.

A snapshot is two sealed files: the pickle, which goes once every worker has read it, and the copies
of its large arrays, which the workers map. The parts that are good for one child only, such as
descriptors, are lifted out of the pickle and sent to each worker by itself.
"""

import contextlib
import marshal
import os
import pickle
import socket
import sys
from collections.abc import Iterator
from multiprocessing import connection, heap, reduction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing import reductions

from .. import _core, _sealed
from .._descriptor import Descriptor, ReadableFile
from .._errors import OutOfSharedMemoryError
from .._runtime import runtime
from . import arrays, unpicklable

_ALIGNMENT = 64
_HAVE_DESCRIPTORS = (connection.Connection, socket.socket, heap.Arena)
_PICKLING_ERRORS = (pickle.PickleError, TypeError, AttributeError, ValueError, RuntimeError)


class Snapshot(NamedTuple):
    pickled: ReadableFile
    copies: ReadableFile
    parts: dict[int, Any]


def take(values: dict[str, Any]) -> Snapshot | None:
    """Pickle a worker's arguments while it is being started. None if no file may be that large."""
    pickled, copies = _sealed.create("shmpool-pickle"), _sealed.create("shmpool-dataset")
    output = _Output(_sealed.Writer(pickled), _sealed.Writer(copies))
    pickler = _Pickler(output)
    try:
        with output:
            pickler.dump(values)
    except _core.Shortage as shortage:
        if shortage.limit == "file_size":
            return None
        name = type(values["dataset"]).__name__
        action = f"copy the dataset, a {name} of {{}}, for its workers"
        error = runtime.no_room(shortage, action, output.size)
        error.args = (
            f"{error} Or keep its arrays in files, opened with numpy.load(path, mmap_mode='r'), or"
            " pass multiprocessing_context='fork': neither needs a copy.",
        )
        raise error from None
    except OutOfSharedMemoryError:  # for a tensor, which can be pickled
        raise
    except _PICKLING_ERRORS as error:
        unpicklable.explain(error, pickler.latest, values)
        raise
    # Files come last, since they alone need none of the few descriptors that a fork server passes.
    parts = sorted(enumerate(pickler.parts), key=lambda part: isinstance(part[1], ReadableFile))
    return Snapshot(pickled, copies, dict(parts))


def load(snapshot: Snapshot) -> Any:
    return _Unpickler(snapshot).load()


class _Output(contextlib.ExitStack):
    """After a shortage it only counts, so that the error can give the size of the whole."""

    def __init__(self, pickled: _sealed.Writer, copies: _sealed.Writer) -> None:
        super().__init__()
        self.size = 0
        self._pickled, self._copies = self.enter_context(pickled), self.enter_context(copies)
        self._shortage: _core.Shortage | None = None
        self.callback(self._raise_shortage)

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self._shortage is None:
            try:
                self._pickled.write(data)
            except _core.Shortage as shortage:
                self._shortage = shortage

    def store(self, size: int, chunks: Iterator[arrays.Array]) -> object:
        self.size += size
        if self._shortage is None:
            try:
                if size > 1 << 24:  # at once, before most of it has been written in small chunks
                    runtime.headroom().require(size, size)
                self._copies.align(_ALIGNMENT)
                for chunk in chunks:
                    self._copies.write(chunk)
            except _core.Shortage as shortage:
                self._shortage = shortage
        return _Copy(self._copies.size - size, self._copies.size)

    def _raise_shortage(self) -> None:
        if self._shortage is not None:
            raise self._shortage


class _Copy(NamedTuple):
    start: int
    stop: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _Copy, tuple(self)


class _Part(NamedTuple):
    number: int


class _Marshalled:
    """A long list of plain values, such as paths and labels.

    Most of pickle's time would go into noting each item, in case it meets that item again.
    """

    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def __reduce__(self) -> tuple[Any, ...]:
        return marshal.loads, (marshal.dumps(self._items),)


class _LongLists:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[list[Any], _Marshalled | None]] = {}

    def __call__(self, items: list[Any]) -> _Marshalled | None:
        if id(items) not in self._seen:
            self._seen[id(items)] = (
                items,
                _Marshalled(items) if _core.is_plain_list(items) else None,
            )
        return self._seen[id(items)][1]


class _Pickler(reduction.ForkingPickler):
    def __init__(self, output: _Output) -> None:
        super().__init__(output)
        self.persistent_id = _core.for_long_lists(_LongLists())  # type: ignore[method-assign]
        self.parts: list[Any] = []
        self.latest: object = None  # if pickling fails, this is what it failed at
        self._arrays = arrays.Reducer(output.store)
        self._arrow_buffer = getattr(sys.modules.get("pyarrow"), "Buffer", ())

    def reducer_override(self, value: Any) -> Any:
        self.latest, kind = value, type(value)
        if kind in self.dispatch_table:
            return self._lift(value) if _is_for_one_child(value) else NotImplemented
        if issubclass(kind, np.ndarray):
            return self._arrays.reduce_array(value)
        if issubclass(kind, self._arrow_buffer):
            return self._arrays.reduce_arrow_buffer(value)
        return self._lift(value) if issubclass(kind, Descriptor) else NotImplemented

    def _lift(self, value: Any) -> tuple[Any, ...]:
        # Its bytes are read now, as on stock, since the next reducer may write to them.
        if self.dispatch_table.get(type(value)) is reductions.reduce_storage and (
            value.device.type == "cpu" and value.nbytes() and not value.is_shared()
        ):
            value.share_memory_()
        self.parts.append(value)
        return _Part, (len(self.parts) - 1,)


def _is_for_one_child(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.is_cpu  # a CPU tensor comes down to its storage
    return type(value) is torch.UntypedStorage or isinstance(value, _HAVE_DESCRIPTORS)


class _Unpickler(pickle.Unpickler):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(_sealed.read(snapshot.pickled))
        size = os.fstat(snapshot.copies.fd).st_size
        copies = arrays.map_bytes(snapshot.copies, 0, size) if size else np.empty(0)
        self._own = {
            _Copy.__name__: lambda start, stop: copies[start:stop],
            _Part.__name__: snapshot.parts.__getitem__,
        }

    def persistent_load(self, items: Any) -> Any:
        return items

    def find_class(self, module: str, name: str) -> Any:
        return self._own[name] if module == __name__ else super().find_class(module, name)
