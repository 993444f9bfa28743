"""Who is using the memory, and the remedy that fits the largest user."""

from collections.abc import Iterable
from multiprocessing.process import BaseProcess

import psutil

from .. import _core
from .._errors import KEEP_CLONES, PREFETCH_LESS, RAISE_MEMORY_LIMIT, amount, ignoring
from .._runtime import runtime
from .watch import AllWorkers, Watch

COPIED_DATASET = (
    "A large list or dict is copied into each worker as it is read; a shmpool.SharedList, a numpy"
    " array or a tensor is not."
)
_REMEDIES = {
    "the pool": f"{KEEP_CLONES} {PREFETCH_LESS}",
    "the trainer": "Look for data that it loads whole, and for lists that grow with every step.",
    "the workers": f"Lower num_workers, and look for what the dataset caches or leaks. "
    f"{COPIED_DATASET}",
    "other processes": "They share this limit; other ranks count among them.",
}


def describe(watch: Watch, room: _core.MemoryLimit, after_kill: bool) -> str:
    pool = sum(each.stats().reserved_bytes for each in (watch.pool, runtime.sharing_pool) if each)
    trainer = anonymous_memory(psutil.Process())
    workers = private_memory(runtime.part(AllWorkers).started())
    others = max(0, room.limit - room.available - pool - trainer - sum(workers))
    # Memory was full when the kill came, so what is free now was the dead worker's.
    freed = room.available if after_kill else 0
    shares = dict(zip(_REMEDIES, (pool, trainer, sum(workers) + freed, others), strict=True))
    largest = max(shares, key=shares.__getitem__)
    return (
        f"The pool has {amount(pool)}. Private memory: the trainer {amount(trainer)},"
        f" {len(workers)} {'surviving ' if after_kill else ''}worker(s) {amount(sum(workers))},"
        f" other processes and the kernel {amount(others)}."
        + (f" The kill freed about {amount(freed)}." if after_kill else "")
        + f"\nThe largest share belongs to {largest}. {_REMEDIES[largest]}"
        f" Or {RAISE_MEMORY_LIMIT}; --shm-size does not help."
    )


def anonymous_memory(process: psutil.Process) -> int:
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def own_memory(process: psutil.Process) -> int:
    """Pages that a forked worker still shares with the trainer count as the trainer's."""
    return min(anonymous_memory(process), int(process.memory_full_info().uss))


def private_memory(workers: Iterable[BaseProcess]) -> list[int]:
    """For each of them that is still running."""
    sizes = []
    for worker in workers:
        with ignoring(psutil.Error):
            if size := own_memory(psutil.Process(worker.pid)):
                sizes.append(size)
    return sizes
