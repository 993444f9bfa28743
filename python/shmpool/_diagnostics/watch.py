"""What is noted about a running loader, so that a later failure can be explained."""

import multiprocessing
import os
import threading
import weakref
from multiprocessing.process import BaseProcess

from .. import _core
from .._errors import ignoring
from .._runtime import runtime
from .epochs import Epochs
from .samples import Tasks
from .stacks import Stacks


class AllWorkers(dict[int, weakref.ref[BaseProcess]]):
    """The workers of all this process's loaders. Any thread may add to it or read it."""

    def add(self, process: BaseProcess) -> None:
        key = id(process)
        self[key] = weakref.ref(process)
        weakref.finalize(process, self.pop, key, None).atexit = False

    def started(self) -> list[BaseProcess]:
        processes = [reference() for reference in self.copy().values()]
        return [each for each in processes if getattr(each, "_popen", None) is not None and each]


class _Watches(weakref.WeakValueDictionary[int, "Watch"]):
    """Those of all this process's loaders."""

    def alive(self) -> list["Watch"]:
        return [each for reference in self.valuerefs() if (each := reference()) is not None]


def oom_kills() -> int | None:
    with ignoring(OSError):
        return runtime.headroom().oom_kills()
    return None


def pids_of_all_workers() -> list[int]:
    watches = runtime.part(_Watches).alive()
    return [watch.pid(worker_id) for watch in watches for worker_id in list(watch.workers)]


class Watch:
    def __init__(self, pool: _core.Pool, diagnose: bool, epochs: Epochs) -> None:
        self.pool, self.epochs = pool, epochs
        self.number = int.from_bytes(os.urandom(7), "little") + 1  # its workers show it
        self.workers: dict[int, BaseProcess] = {}
        self.tasks: list[Tasks] = []  # of each worker
        self.threads_at_fork: dict[int, list[str]] = {}  # the trainer's others, for each worker
        self.stacks = Stacks() if diagnose else None
        self.oom_kills_at_start = oom_kills()
        runtime.part(_Watches)[self.number] = self

    def add(self, worker_id: int, process: BaseProcess) -> None:
        self.workers[worker_id] = process
        runtime.part(AllWorkers).add(process)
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
        return self.tasks[worker_id].name(batch, position) if self.tasks else f"batch {batch}"

    @property
    def full_speed_bytes(self) -> int:
        """What the pool would need so that no worker waits. It is known once one has waited."""
        return self.pool.need

    def note_shortage(self, batch_bytes: int, held_bytes: int) -> None:
        """A batch has found too little room while the program held `held_bytes` of others."""
        own = self.epochs
        others = [each.epochs for each in runtime.part(_Watches).alive() if each.pool is self.pool]
        need = sum(each.prefetched_bytes() for each in others if each is not own)
        # The loop's batch, the one that replaces it, and two that a prefetched one leaves free.
        need += (own.prefetched + 3) * batch_bytes + max(held_bytes, batch_bytes)
        need += need // 32  # blocks are rounded up, and leave gaps
        self.pool.need = own.need = max(self.pool.need, min(need, 1 << 62))
