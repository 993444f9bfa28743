"""Ending all workers side by side when the program ends."""

import time
from multiprocessing.process import BaseProcess

from .. import _log
from .._diagnostics.watch import AllWorkers
from .._runtime import runtime

_SECONDS_TO_END = 2.0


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
