"""The ``shmpool`` logger, and the lines of ``SHMPOOL_LOG`` about the pool itself."""

import logging
import math
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from typing import Any

from . import _core
from .config import VERSION, Settings
from .errors import amount

logger = logging.getLogger("shmpool")
_at_exit: dict[Callable[[], object], Any] = {}
os.register_at_fork(after_in_child=_at_exit.clear)


def info(text: str, name: str | None = None) -> None:
    """Write a line that the user asked for, however the program has set up logging."""
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False
    logger.setLevel(logging.INFO)
    logger.info("%s: %s", name or process_name(), text)


def at_exit(action: Callable[[], object], priority: int = 0) -> None:
    """Unlike atexit, this also runs in ranks that multiprocessing started, and not in their forks.

    Higher priorities come first, and all come before multiprocessing ends its children. An action
    that is given again still runs once.
    """
    if action not in _at_exit or not _at_exit[action].still_active():
        _at_exit[action] = multiprocessing.util.Finalize(None, action, exitpriority=priority)


def report_pool(pool: _core.Pool, settings: Settings) -> None:
    """Log that `pool` has started, and arrange for its peak to be logged at exit."""
    name = process_name()
    most = amount(settings.max_size) if settings.max_size else "the memory limit"
    place = settings.directory or "a memfd"
    reserved = amount(pool.stats().reserved_bytes)
    info(f"version {VERSION} reserved {reserved} in {place}; may grow to {most}", name)

    def report_peak() -> None:
        peak = pool.stats().peak_used_bytes
        limit = pool.max_size()
        # A quarter more covers the gaps. But where a batch found no room, the peak says too little.
        size = max(1, math.ceil(max(min(1.25 * peak, limit), pool.need) / 2**20))
        suggestion = f"SHMPOOL_SIZE={size}MiB"
        if size << 20 > limit:
            suggestion += f" SHMPOOL_MAX_SIZE={size}MiB"
        info(f"peak use was {amount(peak)}; suggested {suggestion}", name)

    at_exit(report_peak)


def process_name() -> str:
    return f"shmpool (rank {number})" if (number := rank()) else "shmpool"


def rank() -> str | None:
    """This process's, if it is one rank of a job."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return str(distributed.get_rank())
    return os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or os.environ.get("LOCAL_RANK")
