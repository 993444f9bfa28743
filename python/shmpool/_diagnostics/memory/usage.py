"""Who is using the memory, and the remedy that fits the largest user, or the one that grew most."""

import os
from typing import NamedTuple

from ..._base import _core
from ..._base.errors import KEEP_CLONES, PREFETCH_LESS, RAISE_MEMORY_LIMIT, amount
from ..._base.runtime import runtime
from . import containers
from .private import private_bytes

_LARGE_DATA = "Look for data that it loads whole, and for lists that grow with every step."
_OTHERS = (
    "They share this limit, and other ranks count among them. If each rank builds the dataset, use"
    " shmpool.once_per_node(build)."
)


class Shares(NamedTuple):
    """In bytes. The trainer's and the workers' are their private memory."""

    pool: int
    trainer: int
    workers: int
    others: int


def shares_before_workers(room: _core.MemoryLimit) -> Shares:
    """It takes no time however large the trainer is, and so counts pages that it has inherited."""
    return _with_others(room, _core.anonymous_bytes("/proc/self"), 0)


def describe_kill(room: _core.MemoryLimit, pids: list[int], dataset: object) -> str:
    """`pids` are the workers of this process's loaders, or with no dataset a Pool's processes."""
    workers = [size for pid in pids if (size := private_bytes(pid))]
    shares = _with_others(room, private_bytes(os.getpid()), sum(workers))
    # Memory was full when the kill came, so what is free now was the dead worker's.
    largest, remedy = _largest(shares._replace(workers=shares.workers + room.available), dataset)
    return (
        f"The pool has {amount(shares.pool)}. Private memory: {_parent(dataset)}"
        f" {amount(shares.trainer)}, {len(workers)} surviving worker(s)"
        f" {amount(shares.workers)}, other processes and the kernel {amount(shares.others)}."
        f" The kill freed about {amount(room.available)}."
        f"\nThe largest share belongs to {largest}. {remedy}"
    )


def describe_growth(
    room: _core.MemoryLimit, pids: list[int], before: Shares, dataset: object
) -> str:
    trainer = shares_before_workers(room).trainer
    now = _with_others(room, trainer, sum(map(private_bytes, pids)))
    grown = Shares(*(max(0, after - first) for after, first in zip(now, before, strict=True)))
    largest, remedy = _largest(grown, dataset)
    return (
        f"Since the first loader started, the trainer has grown by {amount(grown.trainer)},"
        f" {len(pids)} worker(s) by {amount(grown.workers)}, the pool by {amount(grown.pool)}, and"
        f" other processes by {amount(grown.others)}.\nMost of the growth is in {largest}. {remedy}"
    )


def _with_others(room: _core.MemoryLimit, trainer: int, workers: int) -> Shares:
    pools = filter(None, (runtime.batch_pool, runtime.sharing_pool))
    pool = sum(each.stats().reserved_bytes for each in pools)
    others = room.limit - room.available - pool - trainer - workers
    return Shares(pool, trainer, workers, max(0, others))


def _parent(dataset: object) -> str:
    return "the parent" if dataset is None else "the trainer"


def _largest(shares: Shares, dataset: object) -> tuple[str, str]:
    """Its name, and the remedy."""
    largest = max(shares)
    if largest == shares.workers:
        name, remedy = "the workers", _remedy_for_workers(dataset)
    elif largest == shares.trainer:
        name, remedy = _parent(dataset), _LARGE_DATA
    elif largest == shares.pool:
        name = "the pool"
        remedy = KEEP_CLONES if dataset is None else f"{KEEP_CLONES} {PREFETCH_LESS}"
    else:
        name, remedy = "other processes", _OTHERS
    return name, f"{remedy} Or {RAISE_MEMORY_LIMIT}; --shm-size does not help."


def _remedy_for_workers(dataset: object) -> str:
    if dataset is None:
        return "Use fewer processes or smaller tasks; maxtasksperchild ends a leak."
    found = containers.find(dataset)
    fewer = "Lower num_workers, and look for what the dataset caches or leaks for each sample."
    return f"{containers.describe(found)} {fewer}" if found else fewer
