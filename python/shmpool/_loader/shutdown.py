"""Ending all workers side by side when the program ends."""

import multiprocessing
import time
from multiprocessing.process import BaseProcess

from .._base import log

_MARK = "_shmpool_is_worker"
_SECONDS_TO_END = 2.0


def end_at_exit(worker: BaseProcess) -> None:
    """Otherwise multiprocessing sends it SIGTERM and waits for it, however long that takes."""
    setattr(worker, _MARK, True)
    log.at_exit(_end_workers)


def _end_workers() -> None:
    workers = [each for each in multiprocessing.active_children() if hasattr(each, _MARK)]
    for process in workers:
        process.terminate()
    deadline = time.monotonic() + _SECONDS_TO_END
    while time.monotonic() < deadline and any(process.is_alive() for process in workers):
        time.sleep(0.002)
    for process in workers:
        process.kill()
