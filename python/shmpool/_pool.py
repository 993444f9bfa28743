"""This process's pool: opening it, resizing it and reading its figures."""

import dataclasses
import functools
import os
import threading

from . import _blocks, _core, _errors, _log
from ._config import Settings

REQUEST = "for a batch"  # what marks a refusal as the pool's

current: _core.Pool | None = None
serving: _core.Pool | None = None  # set in a loader's worker

_directory: str | None = None
_created_here = False
_opening = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Stats:
    """The figures of a process and its workers. Bytes are payload; the tables come on top."""

    reserved_bytes: int = 0
    used_bytes: int = 0
    peak_used_bytes: int = 0
    live_blocks: int = 0
    allocations: int = 0


def stats() -> Stats:
    """Return the pool's figures, which are all zero before there is a pool."""
    _blocks.release()
    return Stats() if current is None else Stats(*current.stats())


def trim() -> None:
    """Give free memory above ``size`` back to the system now."""
    _blocks.release()
    if current is not None:
        current.trim()


@functools.cache
def memory() -> _core.Headroom:
    return _core.Headroom()


def configure(settings: Settings) -> _core.Pool:
    """Resize the live pool, or create one if there is none in that directory."""
    global current, _directory, _created_here
    size, max_size, directory, log = settings
    with _opening:
        try:
            if current is not None and directory == _directory:
                current.resize(size, max_size)
            else:
                current = _core.Pool.create(memory(), size, max_size, directory)
                _directory, _created_here = directory, True
                if log:
                    _log.report(current, settings)
        except _core.Shortage as shortage:
            action = "reserve {} for its size setting (SHMPOOL_SIZE), which you can lower"
            raise _errors.no_room(shortage, action, size, where=directory or "") from None
        return current


def ensure(settings: Settings) -> _core.Pool:
    with _opening:
        return current or configure(settings)


def let_go(settings: Settings) -> None:
    """Give back all free memory, unless the pool is a parent's, who may still want it."""
    if current is not None and _created_here:
        current.resize(0, settings.max_size)


def serve(pool: _core.Pool, directory: str | None) -> None:
    """Mark this process as a worker that puts its batches in `pool`."""
    global current, serving, _directory, _created_here
    current = serving = pool
    _directory, _created_here = directory, False


def allocate(pool: _core.Pool, size: int) -> _core.Block:
    try:
        return pool.allocate(size)
    except _core.Shortage as shortage:
        raise refusal(pool, shortage, size) from None


def refusal(pool: _core.Pool, shortage: _core.Shortage, size: int) -> Exception:
    return _errors.no_room(shortage, f"allocate {{}} {REQUEST}", size, fd=pool.fileno())


def _after_fork() -> None:
    global _created_here, _opening
    _created_here, _opening = False, threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
