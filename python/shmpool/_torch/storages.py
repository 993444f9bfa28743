"""Where torch's shared storages come from.

In a worker, default collate's come from the pool. All others take the second lane: torch's own
descriptor path, over a memfd that is reserved in full before it is touched.
"""

import os
import shutil
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from .. import _blocks, _core, _errors, _pool
from . import tensors

_Storage: Any = torch.UntypedStorage


def install(is_on: Callable[[], bool]) -> None:
    stock_new_shared = _Storage._new_shared
    stock_new_using_fd = _Storage._new_using_fd_cpu
    stock_share_fd = _Storage._share_fd_cpu_
    stock_share_filename = _Storage._share_filename_cpu_
    stock_is_shared = _Storage.is_shared
    stock_reduce: Any = reductions.reduce_storage

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        if _pool.serving is not None and torch.device(device).type == "cpu":
            return tensors.new_storage(_pool.serving, size)
        return stock_new_shared(size, device=device)

    def new_using_fd(size: int) -> Any:
        return _reserved_storage(size) if is_on() and size else stock_new_using_fd(size)

    def share_fd(self: Any) -> Any:
        _keep_block(self)
        if is_on() and _must_move(self, "descriptor"):
            if hasattr(self, "_swap_data_ptr_"):
                self._swap_data_ptr_(_reserved_storage(self.nbytes()).copy_(self))
            else:
                _require_dev_shm(self.nbytes(), "upgrade to torch 2.12 or later")
        return stock_share_fd(self)

    def share_filename(self: Any) -> Any:
        _keep_block(self)
        if is_on() and _must_move(self, "name"):
            _require_dev_shm(self.nbytes(), "stop selecting the file_system strategy")
        return stock_share_filename(self)

    def is_shared(self: Any) -> bool:
        return bool(stock_is_shared(self)) or tensors.block_of(self) is not None

    def reduce_storage(storage: Any) -> Any:
        # Torch would copy it to a descriptor, and cut it off from those who have it by name.
        if is_on() and storage.device.type == "cpu" and tensors.second_lane_kind(storage) == "name":
            name = storage._share_filename_cpu_()
            storage._shared_incref()
            reductions.shared_cache[name[1]] = reductions.StorageWeakRef(storage)
            return reductions.rebuild_storage_filename, (type(storage), *name)
        return stock_reduce(storage)

    _Storage._new_shared = staticmethod(new_shared)
    _Storage._new_using_fd_cpu = staticmethod(new_using_fd)
    _Storage._share_fd_cpu_ = torch.storage._share_memory_lock_protected(share_fd)
    _Storage._share_filename_cpu_ = share_filename
    _Storage.is_shared = is_shared
    reductions.reduce_storage = reduce_storage  # for whoever reruns init_reductions()
    ForkingPickler.register(_Storage, reduce_storage)


def _keep_block(storage: torch.UntypedStorage) -> None:
    """A move lets go of the old bytes, and so would of their block."""
    if (block := tensors.block_of(storage)) is not None:
        _blocks.keep_until(reductions.StorageWeakRef(storage).expired, block)


def _must_move(storage: torch.UntypedStorage, kind: str) -> bool:
    if storage.device.type != "cpu" or storage.nbytes() == 0:
        return False
    # Torch leaves a mapped file where it is when asked for a descriptor.
    mapped = torch._C.StorageBase.is_shared(storage)  # type: ignore[attr-defined]
    return not mapped or tensors.second_lane_kind(storage) not in (kind, None)


def _reserved_storage(size: int) -> Any:
    try:
        fd = _pool.memory().reserved_file(size)
    except _core.Shortage as shortage:
        raise _errors.no_room(shortage, "reserve {} for a shared tensor", size) from None
    try:
        storage = _Storage._new_shared_fd_cpu(fd, size)
    finally:
        os.close(fd)
    os.set_inheritable(storage._get_shared_fd(), False)
    return storage


def _require_dev_shm(size: int, way_out: str) -> None:
    """Stock torch may not reserve its file, and then dies of SIGBUS while it copies."""
    total, _, free = shutil.disk_usage("/dev/shm")
    if total and size > free:
        raise _errors.OutOfSharedMemoryError(
            f"shmpool could not move {_errors.amount(size)} ({size} bytes) to shared memory:"
            f" /dev/shm has {_errors.amount(free)} free of {_errors.amount(total)}. To make room,"
            f" enlarge it (docker run --shm-size), or {way_out}, so that a memfd is used."
        )
