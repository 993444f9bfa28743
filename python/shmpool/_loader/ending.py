"""Ending workers side by side: when a loop is left, and when the program ends."""

import contextlib
import time
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from .. import _log
from .._diagnostics.watch import AllWorkers
from .._runtime import runtime

_SECONDS_TO_END = 2.0


@contextlib.contextmanager
def waiting_once(iterator: Any) -> Iterator[None]:
    """Torch waits for each worker in turn, and then terminates each and waits for it again."""
    workers = getattr(iterator, "_workers", [])
    together = _Together(workers)
    iterator._workers = [_Leaving(each, together) for each in workers]
    try:
        yield
    finally:
        iterator._workers = workers


class _Together:
    """Each of those two waits has one deadline, which is set when it begins."""

    def __init__(self, workers: list[BaseProcess]) -> None:
        self._running = workers
        self._deadline: float | None = None

    def time_left(self, timeout: float) -> float:
        self._deadline = self._deadline or time.monotonic() + timeout
        return max(0, self._deadline - time.monotonic())

    def terminate(self) -> None:
        running, self._running = self._running, []
        for worker in running:
            self._deadline = None
            worker.terminate()


class _Leaving:
    """Stands in for a worker's process."""

    def __init__(self, worker: BaseProcess, together: _Together) -> None:
        self._worker, self._together = worker, together
        self.terminate = together.terminate

    def join(self, timeout: float | None = None) -> None:
        self._worker.join(timeout and self._together.time_left(timeout))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)


class ExitGuard:
    """At exit, multiprocessing sends workers SIGTERM and waits for them, however long it takes."""

    def __init__(self) -> None:
        _log.at_exit(self._end_workers)

    @staticmethod
    def _end_workers() -> None:
        workers: list[BaseProcess] = runtime.part(AllWorkers).started()
        for process in workers:
            process.terminate()
        deadline = time.monotonic() + _SECONDS_TO_END
        while time.monotonic() < deadline and any(process.is_alive() for process in workers):
            time.sleep(0.002)
        for process in workers:
            process.kill()
