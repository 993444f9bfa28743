"""What is noted about a running loader, so that a later failure can be explained."""

import multiprocessing
import threading
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from ..._base import _core
from ..._base.interrupts import ignoring
from ..._base.runtime import runtime
from ..epochs.account import Epochs
from .samples import LatestTasks
from .stacks import Stacks


def oom_kills() -> int | None:
    with ignoring(OSError):
        return runtime.headroom().oom_kills()
    return None


class WorkerGroup:
    def __init__(
        self,
        pool: _core.Pool,
        number: int,
        diagnose: bool,
        epochs: Epochs,
        all_pids: Callable[[], list[int]],
        dataset: object,
    ) -> None:
        self.pool, self.number, self.epochs = pool, number, epochs
        epochs.pool = weakref.ref(pool)
        self.workers: dict[int, BaseProcess] = {}
        self.tasks: list[LatestTasks] = []  # of each worker
        self.threads_at_fork: dict[int, list[str]] = {}  # the trainer's others, for each worker
        self.stacks = Stacks() if diagnose else None
        self.oom_kills_at_start = oom_kills()
        self.dataset = dataset
        self.all_pids = all_pids  # of the workers of all this process's loaders

    def add(self, worker_id: int, process: BaseProcess) -> None:
        self.workers[worker_id] = process
        if not self.is_new_interpreter(worker_id):
            others = (each for each in threading.enumerate() if each.ident != threading.get_ident())
            # Multiprocessing starts a queue's feeder anew in a fork.
            names = [each.name for each in others if each.name != "QueueFeederThread"]
            self.threads_at_fork[worker_id] = names

    def member(self, worker_id: int) -> _core.Member | None:
        return self.pool.worker_of(self.number, worker_id)

    def pid(self, worker_id: int) -> int:
        """A launcher that does not exec makes this differ from the pid of the process object."""
        member = self.member(worker_id)
        popen = self.workers[worker_id]._popen  # type: ignore[attr-defined]
        return getattr(popen, "pid", 0) if member is None else member.pid

    def has_begun(self, worker_id: int) -> bool:
        """Whether a worker got as far as shmpool's code, which comes after the main script's."""
        last_words = self.stacks and self.stacks.last_words(worker_id)
        return self.member(worker_id) is not None or bool(last_words)

    def is_new_interpreter(self, worker_id: int) -> bool:
        method = self.workers[worker_id]._start_method  # type: ignore[attr-defined]
        return bool((method or multiprocessing.get_start_method()) != "fork")

    def name_task(self, worker_id: int, batch: int, position: int = -1) -> str:
        return self.tasks[worker_id].name(batch, position)
