"""Why a loader is still waiting."""

from typing import NamedTuple

import psutil

from .._errors import amount
from . import activity
from .watch import Watch

FIRST_WARNING = 30.0  # seconds; each later one comes after three times as long
_MOST_DESCRIBED = 3


class Debt(NamedTuple):
    """A worker that the trainer is waiting for. With no batch, it is to start an epoch."""

    worker_id: int
    batch: int | None


def explain(watch: Watch, debts: list[Debt]) -> str:
    stats = watch.pool.stats()
    lines = [_describe(watch, debt) for debt in debts[:_MOST_DESCRIBED]]
    used, reserved = amount(stats.used_bytes), amount(stats.reserved_bytes)
    lines.append(f"The pool has {used} in use of {reserved} reserved.")
    if debts:
        pid = watch.workers[debts[0].worker_id].pid
        lines.append(f"To see where the worker is, run: py-spy dump --pid {pid}")
    return "\n".join(lines)


def _describe(watch: Watch, debt: Debt) -> str:
    pid = watch.workers[debt.worker_id].pid or 0
    owed = "the start of an epoch" if debt.batch is None else f"batch {debt.batch}"
    words = f"worker {debt.worker_id} (pid {pid}) owes {owed}. {_use_of_cpu(pid)}"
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
