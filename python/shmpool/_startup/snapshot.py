"""A dataset's pickle, for the workers that are not forks of their trainer.

A plain dataset, whose pickling runs none of the program's code, is pickled once for all workers.
Any other is pickled for each, as on stock. Either way its large arrays are kept out of the pickle,
in copies that the workers map. So are its storages and files, which each worker is sent by itself.
"""

import functools
import pickle
import re
import resource
import sys
import threading
import types
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing import reductions

from .._base import sealed_files, shortages
from .._base.descriptors import Descriptor, ReadableFile
from .._base.errors import OutOfSharedMemoryError
from .._base.interrupts import is_interrupt
from .._base.runtime import runtime
from .._codec.plain import is_plain_class
from . import arrays, unpicklable
from .copies import Output, Place, Places
from .memmaps import Memmaps

_PICKLING_ERRORS = (pickle.PickleError, TypeError, AttributeError, ValueError, RuntimeError)
_RESIZED = re.compile(r"\w+ (mutated|changed size|keys changed) during iteration")
# Multiprocessing's reducers for these only take them apart.
_CALLABLES = (functools.partial, types.MethodType)
# Comparing a smaller array with the copy for the worker before takes longer than pickling it does.
_LEAST_COMPARED = 32 << 10
_NBYTES = vars(np.ndarray)["nbytes"].__get__


class Snapshot(NamedTuple):
    pickled: ReadableFile
    parts: dict[int, Any]  # what the pickle refers to by number
    memmaps: list[object]  # they keep open the files that workers are to map
    size: int  # about that of stock's pickle
    is_plain: bool


class Series:
    """The snapshots for the workers of one iterator."""

    def __init__(self, workers: int) -> None:
        # On stock, each worker has a copy of the dataset, and the trainer has its pickle.
        self._most_for_stock = runtime.headroom().tightest().available // (workers + 1)
        self.takers = 0  # the workers that it has been given to
        self._values: list[Any] = []
        self._last: Snapshot | None = None
        self._lock = threading.Lock()  # a loader may start its workers on several threads

    def next(self, values: dict[str, Any]) -> Snapshot | None:
        """Call this while the worker is being started. None leaves the pickling to stock."""
        with self._lock:
            is_same = list(map(id, self._values)) == list(map(id, values.values()))
            if not (is_same and self._last and self._last.is_plain):
                self._last, self._values = self._take(values), list(values.values())
            return self._last

    def _take(self, values: dict[str, Any]) -> Snapshot | None:
        output = Output(self._last.parts.values() if self._last else ())
        pickler = _Pickler(output)
        try:
            with output:
                pickler.dump(values)
                placed = pickler.memmaps.place(output, self._most_for_stock)
        except _MayNotFit:
            return None
        except OutOfSharedMemoryError as shortage:
            if shortage is not output.shortage:  # a tensor did not fit
                raise
            if shortage.limit == "file_size":
                return None
            raise _no_room(shortage, values["dataset"], output.size) from None
        except _PICKLING_ERRORS as error:
            if is_interrupt(error):
                raise
            # Stock's pickler is in C, so it uses less stack and lets no other thread run.
            is_too_deep = type(error) is RecursionError and pickler.is_plain
            if is_too_deep or (type(error) is RuntimeError and _RESIZED.fullmatch(str(error))):
                return None
            unpicklable.explain(error, pickler.latest, values)
            raise
        parts = (dict(enumerate(pickler.parts)) | placed).items()
        # Files come last, since only they can do without the few descriptors a fork server passes.
        ordered = dict(sorted(parts, key=lambda part: isinstance(part[1], ReadableFile)))
        memmaps = pickler.memmaps
        size = output.size + memmaps.bytes_by_file
        return Snapshot(output.pickled, ordered, memmaps.by_file, size, pickler.is_plain)


def load(
    pickled: ReadableFile, parts: dict[int, Any], is_shared: bool, on_read: Callable[[], None]
) -> Any:
    """Calls `on_read` once the pickle has been read to its end, and every part has been taken."""
    places, unread = Places(), {*parts, None}  # None stands for the pickle's end

    def note_read(number: int | None = None) -> None:
        unread.discard(number)
        if not unread:
            on_read()

    def take_part(number: int) -> Any:
        note_read(number)
        return places.map(part) if type(part := parts.pop(number)) is Place else part

    # A pickle that is this worker's alone is freed as it is read, or all would be held at once.
    reader = sealed_files.Reader(pickled, frees=not is_shared, on_end=note_read)
    unpickler = _Unpickler(reader.buffered())
    unpickler.take_part = take_part
    return unpickler.load()


def _no_room(shortage: OutOfSharedMemoryError, dataset: object, size: int) -> Exception:
    action = f"copy the dataset, a {type(dataset).__name__} of {{}}, for its workers"
    error = shortages.reworded(shortage, action, size)
    error.args = (
        f"{error} Or keep its arrays in files, opened with numpy.load(path, mmap_mode='r'), or"
        " pass multiprocessing_context='fork': neither needs a copy.",
    )
    return error


class _MayNotFit(Exception):
    """Under ulimit -f a snapshot may have to be given up, so it must not run the program's code."""


class _Part(NamedTuple):
    number: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _Part, tuple(self)


class _Pickler(reduction.ForkingPickler):
    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self.parts: list[Any] = []
        self.memmaps = Memmaps()
        self.is_plain = True
        self.latest: object = None  # if pickling fails, this is what it failed at
        self._output = output
        # They are unbound, since a cycle would keep the snapshot until the next collection.
        self._reducers: dict[type, Callable[..., Any] | None] = {_Part: None}

    def reducer_override(self, value: Any) -> Any:
        self.latest, kind = value, type(value)
        if kind not in self._reducers:
            self._reducers[kind] = self._choose_reducer(kind)
        reducer = self._reducers[kind]
        return NotImplemented if reducer is None else reducer(self, value)

    def _choose_reducer(self, kind: type) -> Callable[..., Any] | None:
        registered = self.dispatch_table.get(kind)
        if registered is reductions.reduce_storage:
            return _Pickler._reduce_storage
        if registered is reductions.reduce_tensor:
            return _Pickler._reduce_tensor
        if registered is None and issubclass(kind, np.ndarray) and is_plain_class(kind):
            return _Pickler._reduce_array
        if registered is None and issubclass(kind, Descriptor):
            return _Pickler._lift
        is_callable = kind in _CALLABLES and registered.__module__ == reduction.__name__
        if not (is_callable or is_plain_class(kind)):
            if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
                raise _MayNotFit
            self.is_plain = False
        arrow_buffer = getattr(sys.modules.get("pyarrow"), "Buffer", ())
        is_buffer = registered is None and issubclass(kind, arrow_buffer)
        return _Pickler._reduce_arrow_buffer if is_buffer else None

    def _reduce_array(self, array: arrays.Array) -> Any:
        is_small = not self.is_plain and _NBYTES(array) < _LEAST_COMPARED
        if is_small or (shared := arrays.describe(array)) is None:
            return NotImplemented
        is_left = self.memmaps.put_off(len(self.parts), shared)
        data = self._add(None if is_left else self._output.store(shared))
        form = type(array), shared.array.shape, shared.dtype, shared.writable
        return arrays.rebuild, (*form, data)

    def _reduce_arrow_buffer(self, buffer: Any) -> Any:
        is_cpu = getattr(buffer, "is_cpu", True)
        if not is_cpu or (shared := arrays.describe(np.frombuffer(buffer, np.uint8))) is None:
            return NotImplemented
        data = self._add(self._output.store(shared))
        return arrays.rebuild_buffer, (buffer.__reduce_ex__(5)[0], buffer.is_mutable, data)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        """A CPU tensor comes down to its storage."""
        return NotImplemented if tensor.is_cpu else self._lift(tensor)

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        # Its bytes are read now, as on stock, since the next reducer may write to them.
        if storage.device.type == "cpu" and storage.nbytes() and not storage.is_shared():
            storage.share_memory_()
        return self._lift(storage)

    def _lift(self, value: Any) -> Any:
        return self._add(value).__reduce__()

    def _add(self, part: Any) -> _Part:
        self.parts.append(part)
        return _Part(len(self.parts) - 1)


class _Unpickler(pickle.Unpickler):
    take_part: Callable[[int], Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.take_part if module == __name__ else super().find_class(module, name)
