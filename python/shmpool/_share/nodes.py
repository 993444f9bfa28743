"""`once_per_node`: one rank shares its dataset and pickles it, and every rank loads that pickle.

Containers go by descriptor. The bytes of arrays and tensors are records of the pickle's file, which
each rank maps privately, and the pickle is its last record.
"""

import ctypes
import io
import mmap
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.multiprocessing import reductions

from .._base import _core
from .._base.descriptors import Identity, ReadableFile, fetch
from .._codec.messages import Call
from .._shared_list import file, ranks
from .._startup import arrays
from .._startup.arrays import Array
from . import stand_ins
from .dataset import give_memory_back, share

T = TypeVar("T")

_LEAST_MAPPED = 4096
_ALIGNMENT = 64
_BUILDER_DIED = "shmpool could not finish once_per_node: the rank that built has died."


def once_per_node(build: Callable[[], T], skip: Iterable[str] = ()) -> T:
    """Run ``build()`` in one rank on each machine, and give every rank there the dataset.

    Its large containers, arrays and tensors are one copy. The containers are read-only, as after
    ``share(dataset, skip)``, and a rank's writes to an array or a tensor stay its own. Every rank
    of the default process group must call this. Without a group it is ``share(build(), skip)``.

    Raises:
        RuntimeError: Another rank raised or died. A rank that raises gets its own exception.
        OutOfSharedMemoryError: The copy does not fit.
        pickle.PicklingError: The dataset cannot be pickled.
    """
    offered: list[ReadableFile] = []  # the others open them here, until the call returns

    def to_records(dataset: T) -> Iterator[Any]:
        return _records_of(share(dataset, skip), offered)

    made = ranks.build_once(build, to_records, _load, "once_per_node", lambda it: share(it, skip))
    give_memory_back()
    return made


def _records_of(dataset: object, offered: list[ReadableFile]) -> Iterator[Any]:
    """Each buffer's record is followed by one of padding."""
    pickled, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(pickled, buffers, offered)
    try:
        pickler.dump(dataset)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise pickle.PicklingError(
            f"shmpool.once_per_node could not pickle the dataset for the other ranks: {error}."
            " Leave that part out in build(), and set it on the dataset that the call returns."
        ) from error
    for buffer in buffers:
        yield buffer
        yield bytes(-buffer.raw().nbytes % _ALIGNMENT)
    yield pickled.getvalue()


def _load(found: ReadableFile) -> Any:
    data, offsets = file.read(found, populate=False)
    own = memoryview(_core.PrivateMapping(found.fd, 0, len(data), writable=True))
    buffers = (own[offsets[at] : offsets[at + 1]] for at in range(0, len(offsets) - 2, 2))
    return pickle.loads(data[offsets[-2] :], buffers=buffers)


class _Pickler(pickle.Pickler):
    """Stores the memory under the views once, so that they are still views of the same memory."""

    def __init__(
        self, output: io.BytesIO, buffers: list[pickle.PickleBuffer], offered: list[ReadableFile]
    ) -> None:
        super().__init__(output, 5, buffer_callback=buffers.append)
        self._offered = offered
        self._memory: dict[tuple[int, int], Call] = {}
        self._storages: dict[Call, Call] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, stand_ins.StandIn):
            return stand_ins.make, value._made_from
        if issubclass(kind, file.Container):
            return value._by_handle()
        if kind is ReadableFile:
            self._offered.append(value)
            return fetch, (value.path, Identity.of(value.fd), _BUILDER_DIED)
        if kind is np.ndarray or kind is np.memmap:
            return self._reduce_array(value)
        if kind is torch.TypedStorage:
            return self._reduce_storage(value._untyped_storage, value.dtype)
        if kind is torch.UntypedStorage:
            return self._reduce_storage(value, torch.uint8)
        return NotImplemented

    def _reduce_array(self, array: Array) -> Any:
        whole, owner = array, array.base
        while owner is not None:  # as_strided puts an object of another class between two arrays
            whole = owner if isinstance(owner, np.ndarray) else whole
            owner = getattr(owner, "base", None)
        is_dense = whole.transpose(np.argsort(whole.strides)[::-1]).flags.c_contiguous
        if whole.nbytes < _LEAST_MAPPED or array.dtype.hasobject or not is_dense:
            return NotImplemented
        start = whole.ctypes.data
        memory = self._memory_at(start, whole.nbytes, whole)
        form = type(array), array.shape, array.dtype, array.flags.writeable
        return arrays.rebuild, (*form, (memory, array.strides), array.ctypes.data - start)

    def _reduce_storage(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
        if storage.device.type != "cpu" or not storage.nbytes():
            return NotImplemented
        memory = self._memory_at(storage.data_ptr(), storage.nbytes(), storage)
        once = self._storages.setdefault(memory, Call(_load_storage, memory, storage.is_shared()))
        return reductions.rebuild_typed_storage, (once, dtype)

    def _memory_at(self, start: int, size: int, owner: object) -> Call:
        if (start, size) not in self._memory:
            self._memory[start, size] = _as_bytes(start, size, owner)
        return self._memory[start, size]


def _as_bytes(start: int, size: int, owner: Any) -> Call:
    """It is loaded as an array of bytes."""
    is_of_a_file = isinstance(owner, np.memmap) and type(cast(object, owner.base)) is mmap.mmap
    if is_of_a_file and owner.filename and owner.mode != "c":
        mode = "r" if owner.mode == "r" else "r+"
        return Call(np.memmap, owner.filename, "u1", mode, owner.offset, (size,))
    view: Any = (ctypes.c_char * size).from_address(start)
    view.owner = owner
    return Call(np.frombuffer, pickle.PickleBuffer(view), "u1")


def _load_storage(memory: Array, is_shared: bool) -> Any:
    """A shared storage is how a trainer talks to its workers, so each rank gets one of its own."""
    storage = torch.from_numpy(memory).untyped_storage()
    if is_shared or len(memory) < _LEAST_MAPPED:
        storage = storage.clone()
    return storage.share_memory_() if is_shared else storage
