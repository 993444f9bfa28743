"""The two lines of ``SHMPOOL_LOG``."""

import logging
import math
import multiprocessing.util
import os

import torch

from . import _core
from ._config import Settings
from ._errors import amount

logger = logging.getLogger("shmpool")


def report(pool: _core.Pool, settings: Settings) -> None:
    """Log that `pool` has started, and arrange for its peak to be logged at exit."""
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False
    logger.setLevel(logging.INFO)
    name = _name()
    most = amount(settings.max_size) if settings.max_size else "the memory limit"
    place = settings.directory or "a memfd"
    logger.info("%s: reserved %s in %s; may grow to %s", name, amount(settings.size), place, most)
    # Unlike atexit, this also runs in ranks that multiprocessing started.
    multiprocessing.util.Finalize(None, _report_peak, (pool, name), exitpriority=0)


def _report_peak(pool: _core.Pool, name: str) -> None:
    _, _, peak, _, _ = pool.stats()
    # A quarter more covers the gaps between blocks.
    suggestion = max(1, math.ceil(1.25 * peak / 2**20))
    logger.info("%s: peak use was %s; suggested SHMPOOL_SIZE=%dMiB", name, amount(peak), suggestion)


def _name() -> str:
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or os.environ.get("LOCAL_RANK")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank = str(torch.distributed.get_rank())
    return f"shmpool (rank {rank})" if rank else "shmpool"
