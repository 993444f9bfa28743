"""What is noted about a running loader, so that a later failure can be explained."""

import contextlib
import weakref
from multiprocessing.process import BaseProcess
from typing import ClassVar

from .. import _core, _pool
from .stacks import Stacks


class Watch:
    all: ClassVar["weakref.WeakSet[Watch]"] = weakref.WeakSet()

    def __init__(self, pool: _core.Pool) -> None:
        self.pool = pool
        self.workers: dict[int, BaseProcess] = {}
        self.stacks = Stacks()
        self.oom_kills_at_start = None
        with contextlib.suppress(OSError):
            self.oom_kills_at_start = _pool.memory().oom_kills()
        self.pin_error: BaseException | None = None
        Watch.all.add(self)

    @staticmethod
    def find(pid: int) -> "tuple[Watch, int] | None":
        """The loader that has this worker, and the worker's id in it."""
        for watch in Watch.all:
            for worker_id, worker in watch.workers.items():
                if worker.pid == pid:
                    return watch, worker_id
        return None
