"""What a loader's trainer and workers share."""

import dataclasses
import time
from multiprocessing import reduction
from typing import Any

from .._base import descriptors
from .._base.config import Settings


class DoneEvent:
    """An event without the lock, which a worker that is killed in ``is_set`` would leave taken."""

    def __init__(self, semaphore: Any) -> None:
        self._semaphore = semaphore

    def set(self) -> None:
        if not self.is_set():
            self._semaphore.release()

    def clear(self) -> None:
        self._semaphore.acquire(False)

    def is_set(self) -> bool:
        return not self._semaphore._semlock._is_zero()

    def wait(self, timeout: float | None = None) -> bool:
        began = time.monotonic()
        while not self.is_set() and (timeout is None or time.monotonic() - began < timeout):
            time.sleep(0.01)
        return self.is_set()


@dataclasses.dataclass
class WorkerConfig:
    pool: Any  # a Pool; in a spawned worker, its Descriptor until the worker joins it
    settings: Settings
    workers: int
    prefetch_factor: int
    trainer: bytes  # the trainer's slot in the pool
    number: int  # with a worker's id, it finds that worker's entry in the pool's header
    channel: bytes  # owns the unread batches, so that they outlive their worker
    writer: descriptors.Descriptor
    longest_pickle: int  # a longer one travels in a block
    done: DoneEvent
    unread: Any  # the stock queue's semaphore, so that qsize() stays true
    with_state: bool  # torchdata's results are (batch, worker_id, state)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "pool": reduction.DupFd(self.pool.fileno())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, pool=descriptors.receive(state["pool"]))
