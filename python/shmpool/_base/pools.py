"""Making, resizing and trimming this process's two pools, which the runtime keeps."""

import contextlib
import os
import time
from collections.abc import Callable

from . import _core, directories, log, shortages
from .config import Settings
from .errors import OutOfSharedMemoryError, amount
from .interrupts import ignoring
from .runtime import runtime

IDLE_SECONDS = 30.0  # after which a pool gives back unused memory above its size

# Some blocks can still be read through something that gives no sign when it goes. Each of these
# functions keeps such blocks, lets go of those that it can, and returns whether it is done.
_keepers: dict[Callable[[], bool], object] = {}


def configure_batch_pool(settings: Settings) -> _core.Pool:
    """Resize the batch pool, or create one if there is none in that directory."""
    forget_closed_pools()
    sizes = _core.Sizes(settings.size, settings.max_size, settings.size_is_default)
    action = "reserve {} for its size setting (SHMPOOL_SIZE), which you can lower"
    with runtime.lock, shortages.trying_to(action, settings.size, settings.directory):
        if runtime.batch_pool is not None and settings.directory == runtime.batch_directory:
            runtime.batch_pool.resize(sizes)
            return runtime.batch_pool
        return _create_batch_pool(settings, sizes)


def open_batch_pool(settings: Settings) -> _core.Pool:
    forget_closed_pools()
    with runtime.lock:
        return runtime.batch_pool or configure_batch_pool(settings)


def open_sharing_pool() -> _core.Pool | None:
    """None if there can be none, as under a tiny ulimit -f. Torch's own way may still work."""
    if runtime.sharing_pool is None or not runtime.sharing_pool.is_open():
        forget_closed_pools()
        with runtime.lock, ignoring(OutOfSharedMemoryError, OSError):
            runtime.sharing_pool = runtime.sharing_pool or _core.Pool.create(
                runtime.headroom(), _core.Sizes(0, None), False, None, IDLE_SECONDS
            )
            if runtime.wants_log():
                log.at_exit(_report_sharing_pool, priority=1)
    return runtime.sharing_pool


def forget_closed_pools() -> None:
    """A process that has closed all its descriptors starts afresh. Its tensors stay valid."""
    if runtime.batch_pool is not None and not runtime.batch_pool.is_open():
        runtime.batch_pool = None
    if runtime.sharing_pool is not None and not runtime.sharing_pool.is_open():
        runtime.sharing_pool = None


def give_back_free_memory() -> None:
    """A parent's batch pool is left alone, since the parent may still want it."""
    forget_closed_pools()
    if runtime.batch_pool is not None and runtime.made_batch_pool:
        settings = runtime.choice.settings
        runtime.batch_pool.resize(_core.Sizes(0, settings.max_size if settings else None))
    if runtime.sharing_pool is not None:
        runtime.sharing_pool.trim()


def keep_until(is_done: Callable[[], bool], block: _core.Block | None = None) -> None:
    release_kept_blocks(if_due=True)
    _keepers[is_done] = block


def release_kept_blocks(if_due: bool = False) -> None:
    """With `if_due`, all such calls together take at most a twentieth of the time."""
    if not _keepers or ((began := time.monotonic()) < runtime.release_due and if_due):
        return
    for is_done in list(_keepers):
        if is_done():
            _keepers.pop(is_done, None)
    runtime.release_due = began + 20 * (time.monotonic() - began)


def _report_sharing_pool() -> None:
    with ignoring(OSError):
        if runtime.sharing_pool and (used := runtime.sharing_pool.stats()).allocations:
            peak = amount(used.peak_used_bytes)
            log.info(f"queues and shared tensors took {used.allocations} block(s); peak {peak}")


def _create_batch_pool(settings: Settings, sizes: _core.Sizes) -> _core.Pool:
    directory = settings.directory
    place = None if directory is None else os.fsencode(directory)
    with directories.checking(directory) if directory else contextlib.nullcontext():
        pool = _core.Pool.create(runtime.headroom(), sizes, True, place, IDLE_SECONDS)
    runtime.batch_pool, runtime.batch_directory, runtime.made_batch_pool = pool, directory, True
    if settings.log:
        log.report_pool(pool, settings)
    return pool
