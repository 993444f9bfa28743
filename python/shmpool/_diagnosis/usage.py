"""Who is using the memory, and the remedy that fits the largest user."""

import contextlib

import psutil

from .. import _core
from .._errors import KEEP_CLONES, PREFETCH_LESS, RAISE_MEMORY_LIMIT, amount
from .watch import Watch

_REMEDIES = {
    "the pool": f"{KEEP_CLONES} {PREFETCH_LESS}",
    "the trainer": "Look for data that it loads whole, and for lists that grow with every step.",
    "the workers": "Lower num_workers, and look for what the dataset caches or leaks. A large list"
    " or dict is copied into each worker as it is read; a numpy array or a tensor is not.",
    "other processes": "They share this limit; other ranks count among them.",
}


def describe(watch: Watch, room: _core.MemoryLimit, after_kill: bool) -> str:
    pool = watch.pool.stats()[0]
    trainer = _anonymous(psutil.Process())
    workers = _private_memory_of_workers()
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


def _anonymous(process: psutil.Process) -> int:
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def _private_memory_of_workers() -> list[int]:
    """Pages that a forked worker still shares with the trainer count as the trainer's."""
    sizes = []
    for pid in [worker.pid for watch in Watch.all for worker in watch.workers.values()]:
        with contextlib.suppress(psutil.Error):
            if pid is not None and (size := _anonymous(process := psutil.Process(pid))):
                sizes.append(min(size, process.memory_full_info().uss))
    return sizes
