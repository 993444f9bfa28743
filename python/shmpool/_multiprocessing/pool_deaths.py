"""Why a process of a ``multiprocessing.Pool`` or a ``ProcessPoolExecutor`` has died.

A Pool gets a warning, and goes on as on stock. An executor's own error gets the cause.
"""

import contextlib
import os
import signal
import threading
import time
import weakref
from multiprocessing import connection
from multiprocessing import pool as pools
from multiprocessing.process import BaseProcess
from typing import Any

from .._base import log
from .._base.patching import Function, patch, within
from .._base.runtime import runtime
from .._diagnostics.failures import deaths
from .._diagnostics.failures.workers import oom_kills
from . import task_pools

_MANAGER = "concurrent.futures.process:_ExecutorManagerThread"
# A Pool whose processes die as they start replaces them for ever.
_BURST, _SECONDS_BETWEEN = 8, 10.0


class _Watched(weakref.WeakKeyDictionary[BaseProcess, int | None]):
    """For each process, the OOM kills that cannot have been its own."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.clear()
        self.retiring = weakref.WeakSet[BaseProcess]()  # they exit with 0 after their last task
        self._warnings, self._warned_at = 0, 0.0

    def may_warn(self) -> bool:
        now = time.monotonic()
        if self._warnings >= _BURST and now < self._warned_at + _SECONDS_BETWEEN:
            return False
        self._warnings, self._warned_at = self._warnings + 1, now
        return True


_watched = _Watched()
os.register_at_fork(after_in_child=_watched.reset)


def note_start(process: Any, target: str) -> None:
    is_executors = target.endswith(":_process_worker")
    if target in task_pools.GUARDS and (is_executors or _is_on()):
        _watched[process] = oom_kills()
        if not is_executors and any(process._args[4:5]):  # maxtasksperchild
            _watched.retiring.add(process)


@patch(
    "pool deaths",
    _MANAGER + ".terminate_broken",
    *within(_MANAGER + "#", "processes pending_work_items executor_reference _broken"),
)
def patch_terminate_broken(self: Any, *args: Any, original: Function, **kwargs: Any) -> None:
    """Adds to a `BrokenProcessPool` which process has died, and why.

    The executor's own thread calls this. An exception would leave its tasks pending.
    """
    words = ""
    with contextlib.suppress(Exception):
        words = _explain_break(list(self.processes.values())) if runtime.choice.queues else ""
        for work in list(self.pending_work_items.values()) if words else ():
            work.future = _Explained(work.future, words)
    original(self, *args, **kwargs)
    if words and (executor := self.executor_reference()) is not None:
        executor._broken += words


class _Explained:
    """Stands in for a future while its executor breaks."""

    def __init__(self, future: Any, words: str) -> None:
        self._future, self._words = future, words

    def set_exception(self, error: BaseException) -> None:
        if self._words not in str(error):  # older Pythons give all the futures one exception
            error.args = (f"{error}{self._words}",)
        self._future.set_exception(error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._future, name)


def _explain_break(processes: list[BaseProcess]) -> str:
    ended = connection.wait([each.sentinel for each in processes], 0)
    pids = [each.pid or 0 for each in processes if each.sentinel not in ended]
    words = ""
    for process in processes:
        if process.sentinel in ended:
            process.join(1)
            if (code := process.exitcode) is not None:
                name, before = f"process {process.pid}", _watched.get(process)
                words += f"\nshmpool: {deaths.cause_of(name, code, before, pids)}"
    return words


@patch("pool deaths", "multiprocessing.pool:Pool._join_exited_workers")
def patch_join_exited_workers(pool: list[Any], *, original: Function) -> Any:
    """Warns that a `Pool`'s process has died, and says why.

    The Pool's own thread calls this, and no longer does once the Pool is terminated.
    """
    before = pool.copy()
    has_cleaned = original(pool)
    for process in before if has_cleaned else ():
        # An exception would end that thread. It runs no signal handler.
        with contextlib.suppress(Exception):
            if process not in pool and process in _watched:
                _warn(process, pool)
    return has_cleaned


def _is_on() -> bool:
    try:
        return runtime.choice.queues and runtime.settings().diagnose
    except ValueError:  # the first loader reports a malformed setting
        return False


def _is_terminated_soon() -> bool:
    """A Ctrl-C ends every process with status 1, and then the program most often ends the Pool."""
    thread: Any = threading.current_thread()
    deadline = time.monotonic() + 0.2
    while thread._state != pools.TERMINATE and time.monotonic() < deadline:
        time.sleep(0.005)
    return bool(thread._state == pools.TERMINATE)


def _warn(process: BaseProcess, survivors: list[BaseProcess]) -> None:
    code = process.exitcode
    before = _watched.pop(process)
    if code is None or (code == 0 and process in _watched.retiring):
        return
    if not _watched.may_warn() or (code == 1 and _is_terminated_soon()):
        return
    name, pids = f"{process.name} (pid {process.pid})", [each.pid or 0 for each in survivors]
    log.logger.warning(
        "shmpool: a process of a multiprocessing.Pool has died. The Pool replaces it, but a task"
        " that it was running is lost, and a wait for that result never ends. A"
        " ProcessPoolExecutor raises an error instead.\n%s",
        deaths.cause_of(name, code, before, pids),
    )
    if code == -signal.SIGKILL and before is not None and (oom_kills() or 0) > before:
        for reference in _watched.keyrefs():  # this kill explains no other death
            if (other := reference()) is not None and (kills := _watched.get(other)) is not None:
                _watched[other] = kills + 1
