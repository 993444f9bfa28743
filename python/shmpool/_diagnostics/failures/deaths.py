"""Why a loader's worker, or a process of a Pool, died."""

import shutil
import signal

from ..._base.activity import Activity
from ..._base.errors import amount
from ..._base.interrupts import INTERRUPTED
from ..._base.runtime import runtime
from .. import activity
from ..memory import usage
from .workers import WorkerGroup

_MEANINGS = {
    signal.SIGSEGV: "A segmentation fault is usually a bug in native code that the program calls,"
    " a corrupt file given to a decoder, or a library that does not survive fork (try"
    " multiprocessing_context='spawn').",
    signal.SIGABRT: "An abort usually means that native code failed an assertion, left a C++"
    " exception uncaught or found its heap corrupted; it often says why on stderr, above.",
    signal.SIGBUS: "A bus error usually means that a mapped file was truncated, or that its file"
    " system is full. Batches are not the cause: the pool reserves their memory first.",
    signal.SIGFPE: "This signal usually means an integer division by zero in native code.",
    signal.SIGILL: "An illegal instruction usually means a library built for a newer processor.",
}


def explain(group: WorkerGroup, worker_id: int, code: int | None, owed: int | None) -> str:
    """`owed` is the batch that the loop was waiting for, if any."""
    pid = group.pid(worker_id)
    name = f"worker {worker_id} (pid {pid})" if pid else f"worker {worker_id}"
    last_words = group.stacks.last_words(worker_id) if group.stacks else ""
    has_launcher = pid != getattr(group.workers[worker_id]._popen, "pid", pid)  # type: ignore[attr-defined]
    if has_launcher and code is not None and code > 128 and code != INTERRUPTED:
        code = 128 - code  # this is how a shell passes its child's signal on
    if code is None:
        cause = f"{name} left no exit status, so the cause is unknown."
    elif code == INTERRUPTED:
        return (
            f"{name} exited with status {code}, as a worker does when it is interrupted by SIGINT"
            " (Ctrl-C). To go on after an interrupt, start a new epoch."
        )
    elif code >= 0 and last_words:
        return f"{name} failed while starting, and exited with status {code}:\n{last_words}"
    else:
        cause = cause_of(name, code, group.oom_kills_at_start, group.all_pids(), group.dataset)
    lines = [cause, _whereabouts(group, worker_id, owed)]
    if code is not None and -code in _MEANINGS:
        stack = f"Its Python stack:\n{last_words}" if last_words else "It left no Python stack."
        lines.append(stack)
    return "\n".join(filter(None, lines))


def cause_of(
    name: str, code: int, kills_before: int | None, pids: list[int], dataset: object = None
) -> str:
    """`kills_before` is the count of OOM kills when it started, and `pids` are its fellows."""
    if code >= 0:
        return (
            f"{name} exited with status {code}; no signal or OOM killer ended it. Code in it called"
            " exit, or it failed while starting; it may have said why on stderr, above."
        )
    if -code == signal.SIGKILL:
        return _explain_kill(name, kills_before, pids, dataset)
    known = {each.value: f"{each.name}, " for each in signal.Signals}
    meaning = signal.strsignal(-code) if -code < signal.NSIG else "unknown"
    lines = [f"{name} died of signal {-code} ({known.get(-code, '')}{meaning})."]
    if -code not in _MEANINGS:
        return f"{lines[0]} The sender is unknown; the OOM killer uses only SIGKILL."
    lines.append(_MEANINGS[signal.Signals(-code)])
    if -code == signal.SIGBUS:
        total, used, _ = shutil.disk_usage("/dev/shm")
        lines.append(f"/dev/shm has {amount(used)} in use of {amount(total)}.")
    return "\n".join(lines)


def _whereabouts(group: WorkerGroup, worker_id: int, owed: int | None) -> str:
    member = group.member(worker_id)
    if member is not None and member.activity > Activity.IDLE:
        task = group.name_task(worker_id, member.batch, member.position)
        return f"It was {activity.describe(member.activity)}, at {task}."
    if member is not None:
        return f"It was {activity.describe(member.activity)}, and was reading no sample."
    return "" if owed is None else f"It owed {group.name_task(worker_id, owed)}."


def _explain_kill(name: str, before: int | None, pids: list[int], dataset: object) -> str:
    of_loader = dataset is not None
    headroom = runtime.headroom()
    cgroup, kills = headroom.cgroup(), headroom.oom_kills()
    whose = "cgroup's" if cgroup else "machine's"
    if kills is None or before is None:
        return f"{name} got SIGKILL. The cause is unknown: this kernel does not count OOM kills."
    if kills <= before:
        return (
            f"{name} got SIGKILL, and the cause is unknown. The kernel's OOM killer is ruled out:"
            f" the {whose} oom_kill count did not rise. That leaves kill -9, a job scheduler, or a"
            " daemon such as earlyoom or systemd-oomd."
        )
    room = cgroup or headroom.host()
    limit = "the cgroup's memory limit" if cgroup else "the machine's memory, with no cgroup limit,"
    return (
        f"{name} ran out of memory: it got SIGKILL, and the {whose} oom_kill count rose by"
        f" {kills - before} while {'this loader' if of_loader else 'it'} ran; {limit} is"
        f" {amount(room.limit)}.\n{usage.describe_kill(room, pids, dataset)}"
    )
