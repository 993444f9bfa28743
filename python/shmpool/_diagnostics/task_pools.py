"""The warning that a process of a ``multiprocessing.Pool`` has died. The Pool does as on stock."""

import contextlib
import signal
import time
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from .. import _log
from .._runtime import runtime
from . import deaths
from .watch import oom_kills

# A Pool whose processes die as they start replaces them for ever.
_BURST, _SECONDS_BETWEEN = 8, 10.0


class _Watched(weakref.WeakKeyDictionary[BaseProcess, int | None]):
    """For each process, the OOM kills that cannot have been its own."""

    def __init__(self) -> None:
        super().__init__()
        self._warnings, self._warned_at = 0, 0.0

    def may_warn(self) -> bool:
        now = time.monotonic()
        if self._warnings >= _BURST and now < self._warned_at + _SECONDS_BETWEEN:
            return False
        self._warnings, self._warned_at = self._warnings + 1, now
        return True


def note_start(process: BaseProcess) -> None:
    if "PoolWorker" in process.name and _is_on():
        runtime.part(_Watched)[process] = oom_kills()


def warning_of_deaths(stock: Callable[..., Any]) -> Callable[..., Any]:
    def _join_exited_workers(pool: list[Any]) -> Any:
        """The Pool's own thread calls this, and no longer does once the Pool is terminated."""
        before = pool.copy()
        has_cleaned = stock(pool)
        for process in before if has_cleaned else ():
            # An exception would end that thread. It runs no signal handler.
            with contextlib.suppress(Exception):
                if process not in pool and process in runtime.part(_Watched):
                    _warn(process, pool)
        return has_cleaned

    return _join_exited_workers


def _is_on() -> bool:
    try:
        return runtime.choice.queues and runtime.settings().diagnose
    except ValueError:  # the first loader reports a malformed setting
        return False


def _warn(process: BaseProcess, survivors: list[BaseProcess]) -> None:
    watched, code = runtime.part(_Watched), process.exitcode
    before = watched.pop(process)
    # With status 1 it has printed an exception, which is most often a KeyboardInterrupt.
    if code is None or code in (0, 1) or not watched.may_warn():
        return
    name, pids = f"{process.name} (pid {process.pid})", [each.pid or 0 for each in survivors]
    _log.logger.warning(
        "shmpool: a process of a multiprocessing.Pool has died. The Pool replaces it, but a task"
        " that it was running is lost, and a wait for that result never ends. A"
        " ProcessPoolExecutor raises an error instead.\n%s",
        deaths.cause_of(name, code, before, pids, of_loader=False),
    )
    if code == -signal.SIGKILL and before is not None and (oom_kills() or 0) > before:
        for reference in watched.keyrefs():  # this kill explains no other death
            if (other := reference()) is not None and (kills := watched.get(other)) is not None:
                watched[other] = kills + 1
