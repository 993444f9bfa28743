"""Torch's storages: making shared ones in a pool, and moving private ones into it.

A storage that no pool can take falls back to torch's own way, with a file for each storage.
"""

import ctypes
import shutil
from typing import Any, Literal

import torch
from torch.multiprocessing import reductions

from .._base import _core, errors, patching, pools, shortages
from .._base.patching import Function, patch, within
from .._base.runtime import runtime

Storage = torch.UntypedStorage

_LIFT_LIMITS = "raise ulimit -f and ulimit -v"
_STORAGE = "torch:UntypedStorage."
_CPU = torch.device("cpu")

runtime.torch_moves_in_place = hasattr(Storage, "_swap_data_ptr_")


def for_a_batch(size: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """A flat tensor of `size` bytes. In a worker it is a loan, if the pool has room.

    It never waits for the pool, or workers could deadlock on half-built batches.
    """
    if (worker := runtime.worker) is not None and size > 0:
        tensor = _core.lend_tensor(worker.pool, size, worker.spare(size), dtype)
        if tensor is not None:
            return tensor
        with shortages.trying_to(shortages.FOR_A_BATCH, size):
            runtime.headroom().require(size, 0)  # with no margin, as private memory is on stock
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
    tensor = torch.empty(0, dtype=like.dtype, device=_CPU)
    tensor.set_(storage, 0, like.shape, like.stride())
    return tensor.requires_grad_(like.requires_grad)


@patch(
    "tensors",
    "torch.utils.data._utils.collate:collate_tensor_fn",
    "torch.utils.data._utils.collate:default_collate_fn_map",
    only="_typed_storage _new_shared",
)
def patch_collate_tensor_fn(batch: Any, *, collate_fn_map: Any = None, original: Function) -> Any:
    """Gets default collate its loan in fewer steps than through `_new_shared`.

    Stock's way to its output tensor takes longer than stacking a small batch does.
    """
    first = batch[0]
    is_ordinary = type(first) is torch.Tensor and first.is_cpu and first.layout is torch.strided
    if runtime.worker is None or not is_ordinary or first.is_nested or first.is_quantized:
        return original(batch, collate_fn_map=collate_fn_map)
    out = for_a_batch(len(batch) * first.nbytes, first.dtype)
    return torch.stack(batch, 0, out=out.resize_(len(batch), *first.shape))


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
    return patching.originals["torch.multiprocessing.reductions:reduce_storage"](storage)


@patch(
    "tensors",
    _STORAGE + "_new_shared",
    *within(_STORAGE, "_cdata _weak_ref _free_weak_ref _new_with_weak_ptr"),
    "torch:TypedStorage#_untyped_storage",
)
def patch_new_shared(cls: Any, size: int, *, device: Any = "cpu", original: Function) -> Any:
    """Makes a new shared storage in a pool, with zeros in it as a new file has."""
    if size and torch.device(device).type == "cpu":
        if runtime.worker is not None:
            return _zeroed(for_a_batch(size).untyped_storage())
        if runtime.choice.moves_tensors:
            pool = pools.open_sharing_pool()
            if pool and (storage := _core.new_storage(pool, size)) is not None:
                return _zeroed(storage)
            _require_room_for_a_file(size, _LIFT_LIMITS)
    return original(cls, size, device=device)


@patch("tensors", _STORAGE + "share_memory_", "torch:_C.StorageBase.is_shared")
def patch_share_memory(self: Storage, *args: Any, original: Function, **kwargs: Any) -> Any:
    """Moves a private storage into the sharing pool, and leaves a pool's storage where it is."""
    if _core.keep_shared(self):
        return self
    if runtime.moves_storages() and not _can_stay(self):
        pool = pools.open_sharing_pool()
        if pool is not None and _core.move_into(pool, self):
            return self
    return original(self, *args, **kwargs)


@patch("tensors", _STORAGE + "is_shared")
def patch_is_shared(self: Storage, *, original: Function) -> bool:
    """Is true of a pool's storage."""
    return original(self) or _core.block_of(self) is not None


@patch(
    "tensors",
    _STORAGE + "_share_fd_cpu_",
    _STORAGE + "_get_shared_fd",
    "torch.multiprocessing.reductions:StorageWeakRef.expired",
)
def patch_share_fd(self: Storage, *args: Any, original: Function, **kwargs: Any) -> Any:
    """Checks that `/dev/shm` has room, when torch's own way is used."""
    way_out = _LIFT_LIMITS if runtime.torch_moves_in_place else "upgrade to torch 2.12 or later"
    _prepare_for_a_file(self, "descriptor", way_out)
    return original(self, *args, **kwargs)


@patch("tensors", _STORAGE + "_share_filename_cpu_")
def patch_share_filename(self: Storage, *args: Any, original: Function, **kwargs: Any) -> Any:
    """Does the same for the `file_system` strategy."""
    _prepare_for_a_file(self, "name", "stop selecting the file_system strategy")
    return original(self, *args, **kwargs)


def _prepare_for_a_file(storage: Storage, kind: str, way_out: str) -> None:
    # Torch leaves a mapped file where it is when asked for a descriptor.
    stays = _can_stay(storage) and torchs_kind(storage) in (kind, None)
    if runtime.choice.on and not stays:
        _require_room_for_a_file(storage.nbytes(), way_out)
    if (block := _core.block_of(storage)) is not None:  # a numpy view may still see it
        pools.keep_until(reductions.StorageWeakRef(storage).expired, block)


def _zeroed(storage: Storage) -> Storage:
    """Not with ``fill_``, whose OpenMP threads hang in a forked child."""
    ctypes.memset(storage.data_ptr(), 0, storage.nbytes())
    return storage


def _is_mapped(storage: Storage) -> bool:
    return bool(torch._C.StorageBase.is_shared(storage))  # type: ignore[attr-defined]


def _can_stay(storage: Storage) -> bool:
    return storage.device != _CPU or storage.nbytes() == 0 or _is_mapped(storage)


def _require_room_for_a_file(size: int, way_out: str) -> None:
    """Stock torch may not reserve its file, and then dies of SIGBUS while it copies."""
    with shortages.trying_to("get {} of shared memory", size):
        runtime.headroom().require(size, size)
    total, _, free = shutil.disk_usage("/dev/shm")
    if total and size > free:
        raise errors.OutOfSharedMemoryError(
            f"shmpool could not move {errors.amount(size)} ({size} bytes) to shared memory:"
            f" /dev/shm has {errors.amount(free)} free of {errors.amount(total)}. To make room,"
            f" enlarge it (docker run --shm-size), or {way_out}, so that the pool is used."
        )
