"""What is noted about a running loader, so that a later failure can be explained."""

import weakref
from multiprocessing.process import BaseProcess

from .. import _core, _errors
from .._runtime import runtime
from .stacks import Stacks


class AllWorkers(list[weakref.ref[BaseProcess]]):
    """The workers of all this process's loaders. Any thread may add to it or read it."""

    def add(self, process: BaseProcess) -> None:
        for reference in [each for each in self.copy() if each() is None]:
            with _errors.ignoring(ValueError):
                self.remove(reference)
        self.append(weakref.ref(process))

    def started(self) -> list[BaseProcess]:
        processes = [reference() for reference in self.copy()]
        return [each for each in processes if getattr(each, "_popen", None) is not None and each]


class Watch:
    def __init__(self, pool: _core.Pool, diagnose: bool) -> None:
        self.pool = pool
        self.workers: dict[int, BaseProcess] = {}
        self.stacks = Stacks() if diagnose else None
        self.oom_kills_at_start = None
        with _errors.ignoring(OSError):
            self.oom_kills_at_start = runtime.headroom().oom_kills()

    def add(self, worker_id: int, process: BaseProcess) -> None:
        self.workers[worker_id] = process
        runtime.part(AllWorkers).add(process)
