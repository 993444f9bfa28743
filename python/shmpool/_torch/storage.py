"""Torch's storages: making shared ones in a pool, and moving private ones into it.

A storage that no pool can take falls back to torch's own way, with a file for each storage.
"""

import shutil
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch.multiprocessing import reductions

from .. import _core, _errors
from .._errors import SHARE
from .._runtime import runtime
from . import MOVES_IN_PLACE

Storage = torch.UntypedStorage

_LIFT_LIMITS = "raise ulimit -f and ulimit -v"
_CPU = torch.device("cpu")


def view_of(
    storage: Storage, dtype: torch.dtype, start: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, start, shape, strides)


def for_a_batch(size: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """A flat tensor of `size` bytes. In a worker it is a loan, if the pool has room.

    It never waits for the pool, or workers could deadlock on half-built batches.
    """
    if (worker := runtime.worker) is not None and size > 0:
        tensor = _core.lend_tensor(worker.pool, size, worker.spare(size), dtype)
        if tensor is not None:
            return tensor
        try:
            runtime.headroom().require(size, 0)  # with no margin, as private memory is on stock
        except _core.Shortage as shortage:
            raise runtime.no_room(shortage, "allocate {} for a batch", size) from None
    return torch.empty(size // dtype.itemsize, dtype=dtype, device=_CPU)


def empty(*size: Any, **options: Any) -> torch.Tensor:
    """``torch.empty``, but in a loader's worker a CPU tensor is in the pool.

    It then reaches the trainer uncopied, so the worker must not write to it after returning it.
    """
    if runtime.worker is None or options.get("out") is not None or options.get("pin_memory"):
        return torch.empty(*size, **options)
    probe = torch.empty(0, device=options.get("device"), layout=options.get("layout"))
    if not probe.is_cpu or probe.layout is not torch.strided:
        return torch.empty(*size, **options)
    options["device"] = "meta"
    like = torch.empty(*size, **options)
    storage = for_a_batch(like.nbytes).untyped_storage()
    tensor = view_of(storage, like.dtype, 0, like.shape, like.stride())
    return tensor.requires_grad_(like.requires_grad)


def stacking(stock: Callable[..., Any]) -> Callable[..., Any]:
    def collate_tensor_fn(batch: Any, *, collate_fn_map: Any = None) -> Any:
        """Stock's way to its output tensor takes longer than stacking a small batch does."""
        first = batch[0]
        is_plain = type(first) is torch.Tensor and first.is_cpu and first.layout is torch.strided
        if runtime.worker is None or not is_plain or first.is_nested or first.is_quantized:
            return stock(batch, collate_fn_map=collate_fn_map)
        out = for_a_batch(len(batch) * first.nbytes, first.dtype)
        return torch.stack(batch, 0, out=out.resize_(len(batch), *first.shape))

    return collate_tensor_fn


def torchs_kind(storage: Storage) -> Literal["descriptor", "name"] | None:
    """How torch itself shares this storage. A mapped ordinary file has neither."""
    if not _is_mapped(storage):
        return None
    try:
        return "descriptor" if storage._get_shared_fd() >= 0 else None  # type: ignore[attr-defined]
    except RuntimeError:
        return "name"


def reduce_as_torch_does(storage: Storage) -> Any:
    # Torch would copy it to a descriptor, and cut it off from those who have it by name.
    if runtime.choice.on and storage.device == _CPU and torchs_kind(storage) == "name":
        name = storage._share_filename_cpu_()
        storage._shared_incref()
        reductions.shared_cache[name[1]] = reductions.StorageWeakRef(storage)
        return reductions.rebuild_storage_filename, (type(storage), *name)
    return runtime.originals["torch.multiprocessing.reductions:reduce_storage"](storage)


def new_shared(stock: Callable[..., Any]) -> Callable[..., Any]:
    def _new_shared(cls: Any, size: int, *, device: Any = "cpu") -> Any:
        if size and torch.device(device).type == "cpu":
            if runtime.worker is not None:
                return for_a_batch(size).untyped_storage()
            if runtime.choice.moves_tensors:
                pool = runtime.open_sharing_pool()
                storage = pool and _shared(_core.new_storage, pool, size)
                if storage is not None:
                    return storage
                _require_room_for_a_file(size, _LIFT_LIMITS)
        return stock(cls, size, device=device)

    return _new_shared


def share_memory(stock: Callable[..., Any]) -> Callable[..., Any]:
    def share_memory_(self: Storage, *args: Any, **kwargs: Any) -> Any:
        if _core.keep_shared(self):
            return self
        if MOVES_IN_PLACE and runtime.choice.moves_tensors and not _can_stay(self):
            pool = runtime.open_sharing_pool()
            if pool is not None and _shared(_core.move_into, pool, self):
                return self
        return stock(self, *args, **kwargs)

    return share_memory_


def is_shared(stock: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self: stock(self) or _core.block_of(self) is not None


def moving_to_a_file(kind: Literal["descriptor", "name"]) -> Callable[[Any], Callable[..., Any]]:
    way_out = _LIFT_LIMITS if MOVES_IN_PLACE else "upgrade to torch 2.12 or later"
    if kind == "name":
        way_out = "stop selecting the file_system strategy"

    def patch(stock: Callable[..., Any]) -> Callable[..., Any]:
        def share(self: Storage, *args: Any, **kwargs: Any) -> Any:
            # Torch leaves a mapped file where it is when asked for a descriptor.
            stays = _can_stay(self) and torchs_kind(self) in (kind, None)
            if runtime.choice.on and not stays:
                _require_room_for_a_file(self.nbytes(), way_out)
            if (block := _core.block_of(self)) is not None:  # a numpy view may still see it
                runtime.hold_until(reductions.StorageWeakRef(self).expired, block)
            return stock(self, *args, **kwargs)

        return share

    return patch


def _is_mapped(storage: Storage) -> bool:
    return bool(torch._C.StorageBase.is_shared(storage))  # type: ignore[attr-defined]


def _can_stay(storage: Storage) -> bool:
    return storage.device != _CPU or storage.nbytes() == 0 or _is_mapped(storage)


def _shared(make: Callable[[_core.Pool, Any], Any], pool: _core.Pool, source: Any) -> Any:
    try:
        return make(pool, source)
    except _core.Shortage as shortage:
        raise runtime.no_room(shortage, SHARE, shortage.request) from None


def _require_room_for_a_file(size: int, way_out: str) -> None:
    """Stock torch may not reserve its file, and then dies of SIGBUS while it copies."""
    try:
        runtime.headroom().require(size, size)
    except _core.Shortage as shortage:
        raise runtime.no_room(shortage, SHARE, size) from None
    total, _, free = shutil.disk_usage("/dev/shm")
    if total and size > free:
        raise _errors.OutOfSharedMemoryError(
            f"shmpool could not move {_errors.amount(size)} ({size} bytes) to shared memory:"
            f" /dev/shm has {_errors.amount(free)} free of {_errors.amount(total)}. To make room,"
            f" enlarge it (docker run --shm-size), or {way_out}, so that the pool is used."
        )
