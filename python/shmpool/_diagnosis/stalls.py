"""Why a loader timed out."""

import psutil

from .._errors import amount
from . import deaths
from .watch import Watch


def explain(watch: Watch, worker_id: int | None, index: int) -> str:
    reserved, used, *_ = watch.pool.stats()
    pool = (
        f"The pool has {amount(used)} in use of {amount(reserved)} reserved; it raises an error"
        " when it is full and never waits for room."
    )
    if worker_id is None:
        pids = ", ".join(str(worker.pid) for worker in watch.workers.values())
        return (
            f"a worker has not answered the call to start an epoch. It is unknown which of pids"
            f" {pids}.\n{pool}\nTo see where each is, run: py-spy dump --pid PID"
        )
    worker = watch.workers[worker_id]
    if not worker.is_alive():
        return deaths.explain(watch, worker_id)
    return (
        f"worker {worker_id} (pid {worker.pid}) owes batch {index}. {_activity(worker.pid)}\n"
        f"{pool}\nTo see where the worker is, run: py-spy dump --pid {worker.pid}"
    )


def _activity(pid: int | None) -> str:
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
