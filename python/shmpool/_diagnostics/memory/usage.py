"""Who is using the memory, and the remedy that fits the largest user."""

import os

from ..._base import _core
from ..._base.errors import KEEP_CLONES, PREFETCH_LESS, RAISE_MEMORY_LIMIT, amount
from ..._base.runtime import runtime
from . import containers

COPIED_DATASET = (
    "A large list or dict is copied into each worker as it is read; a shmpool.SharedList or"
    " SharedDict, a numpy array or a tensor is not."
)
_LARGE_DATA = "Look for data that it loads whole, and for lists that grow with every step."
_OTHERS = "They share this limit; other ranks count among them."


def describe(
    room: _core.MemoryLimit, pids: list[int], after_kill: bool, dataset: object = None
) -> str:
    """`pids` are the workers of this process's loaders, or with no dataset a Pool's processes."""
    of_loader = dataset is not None
    pools = filter(None, (runtime.batch_pool, runtime.sharing_pool))
    pool = sum(each.stats().reserved_bytes for each in pools)
    trainer = _core.private_bytes(os.getpid())
    workers = [size for pid in pids if (size := _core.private_bytes(pid))]
    others = max(0, room.limit - room.available - pool - trainer - sum(workers))
    # Memory was full when the kill came, so what is free now was the dead worker's.
    freed = room.available if after_kill else 0
    parent = "the trainer" if of_loader else "the parent"
    fewer = (
        f"Lower num_workers, and look for what the dataset caches or leaks. {COPIED_DATASET}"
        if of_loader
        else "Use fewer processes or smaller tasks; maxtasksperchild ends a leak."
    )
    shares = [
        (pool, "the pool", f"{KEEP_CLONES} {PREFETCH_LESS}" if of_loader else KEEP_CLONES),
        (trainer, parent, _LARGE_DATA),
        (sum(workers) + freed, "the workers", fewer),
        (others, "other processes", _OTHERS),
    ]
    _, largest, remedy = max(shares)
    if of_loader and largest == "the workers":
        remedy = f"{remedy} {containers.describe(dataset)}".rstrip()
    return (
        f"The pool has {amount(pool)}. Private memory: {parent} {amount(trainer)},"
        f" {len(workers)} {'surviving ' if after_kill else ''}worker(s) {amount(sum(workers))},"
        f" other processes and the kernel {amount(others)}."
        + (f" The kill freed about {amount(freed)}." if after_kill else "")
        + f"\nThe largest share belongs to {largest}. {remedy}"
        f" Or {RAISE_MEMORY_LIMIT}; --shm-size does not help."
    )
