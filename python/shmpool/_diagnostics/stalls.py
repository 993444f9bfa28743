"""Why a loader is still waiting."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from .. import _log
from .._errors import amount, ignoring
from . import activity
from .watch import Watch

FIRST_WARNING = 30.0  # seconds
_MOST_DESCRIBED = 3
_PY_SPY = "To see where the worker is, run: py-spy dump --pid {}"


class Debt(NamedTuple):
    """A worker that the trainer is waiting for. With no batch, it is to start an epoch."""

    worker_id: int
    batch: int | None


def warn(waited: float, explain: Callable[[], str]) -> float:
    """Returns how long the wait will have lasted when the next warning is due."""
    with ignoring(Exception):
        _log.logger.warning(
            "shmpool: the loader has waited %.0f s, and goes on waiting, since a slow dataset looks"
            " the same as a stuck one.\n%s",
            waited,
            explain(),
        )
    return 3 * waited


def explain(watch: Watch, debts: list[Debt]) -> str:
    stats = watch.pool.stats()
    pids = [watch.workers[debt.worker_id].pid or 0 for debt in debts[:_MOST_DESCRIBED]]
    lines = []
    for debt, pid in zip(debts, pids, strict=False):
        owed = "the start of an epoch" if debt.batch is None else f"batch {debt.batch}"
        lines.append(f"worker {debt.worker_id} (pid {pid}) owes {owed}. {_describe(watch, pid)}")
    used, reserved = amount(stats.used_bytes), amount(stats.reserved_bytes)
    lines.append(f"The pool has {used} in use of {reserved} reserved.")
    return "\n".join([*lines, *map(_PY_SPY.format, pids[:1])])


@contextlib.contextmanager
def watching_start(
    watch: Watch, worker_id: int, find_pid: Callable[[], int | None]
) -> Iterator[None]:
    """Starting a new interpreter blocks until it has read its dataset, so another thread warns."""
    has_started, began = threading.Event(), time.monotonic()

    def warn_until_started() -> None:
        due = FIRST_WARNING
        while not has_started.wait(began + due - time.monotonic()):
            waited = time.monotonic() - began
            due = warn(waited, lambda: _explain_start(watch, worker_id, find_pid()))

    thread = threading.Thread(target=warn_until_started, name="shmpool", daemon=True)
    try:
        thread.start()
        yield
    finally:
        has_started.set()
    thread.join()


def _explain_start(watch: Watch, worker_id: int, pid: int | None) -> str:
    words = (
        "has not finished starting. For that the trainer pickles the dataset, and the worker"
        " imports the main script and unpickles it. Keep the script's own work under"
        ' `if __name__ == "__main__":`.'
    )
    if pid is None:  # it has none yet, or only the forkserver knows it
        return f"worker {worker_id} {words}"
    return f"worker {worker_id} (pid {pid}) {words} {_describe(watch, pid)}\n{_PY_SPY.format(pid)}"


def _describe(watch: Watch, pid: int) -> str:
    words = _use_of_cpu(pid)
    if (member := watch.pool.member(pid)) is not None:
        words += f" Its state: {activity.describe(member.activity)}."
    if watch.stacks is not None and (stack := watch.stacks.ask(pid)):
        words += f" Its Python stack:\n{stack}"
    return words


def _use_of_cpu(pid: int) -> str:
    process = psutil.Process(pid)
    percent = process.cpu_percent(interval=0.2)
    status = process.status()
    if percent >= 10 or status == psutil.STATUS_RUNNING:
        return f"It is using CPU ({percent:.0f}%): the work is slow, or in an endless loop."
    if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return "It is not using CPU: a signal or a debugger has stopped it."
    if status == psutil.STATUS_DISK_SLEEP:
        return "It is not using CPU: it is waiting for a disk or a network file system."
    return "It is not using CPU: it is asleep, or waiting for I/O or a lock."
