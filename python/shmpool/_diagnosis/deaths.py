"""Why a worker died."""

import re
import shutil
import signal

from .. import _pool
from .._errors import amount
from . import usage
from .watch import Watch

# How torch's own report of a death begins.
NOTICE = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)")

_MEANINGS = {
    signal.SIGSEGV: "A segmentation fault is usually a bug in native code that the dataset calls,"
    " a corrupt file given to a decoder, or a library that does not survive fork (try"
    " multiprocessing_context='spawn').",
    signal.SIGABRT: "An abort usually means that native code failed an assertion, left a C++"
    " exception uncaught or found its heap corrupted; it often says why on stderr, above.",
    signal.SIGBUS: "A bus error usually means that a mapped file was truncated, or that its file"
    " system is full. Batches are not the cause: the pool reserves their memory first.",
    signal.SIGFPE: "This signal usually means an integer division by zero in native code.",
    signal.SIGILL: "An illegal instruction usually means a library built for a newer processor.",
}


def explain(watch: Watch, worker_id: int) -> str:
    worker = watch.workers[worker_id]
    name, code = f"worker {worker_id} (pid {worker.pid})", worker.exitcode
    if code is None:
        return f"{name} left no exit status, so the cause is unknown."
    if code >= 0:
        return (
            f"{name} exited with status {code}; no signal or OOM killer ended it. Code in it called"
            " exit, or it failed while starting; it may have said why on stderr, above."
        )
    if -code == signal.SIGKILL:
        return _explain_kill(watch, name)
    lines = [f"{name} died of signal {-code} ({signal.strsignal(-code)})."]
    if -code not in _MEANINGS:
        return f"{lines[0]} The sender is unknown; the OOM killer uses only SIGKILL."
    lines.append(_MEANINGS[signal.Signals(-code)])
    if -code == signal.SIGBUS:
        total, used, _ = shutil.disk_usage("/dev/shm")
        lines.append(f"/dev/shm has {amount(used)} in use of {amount(total)}.")
    stack = watch.stacks.read(worker_id)
    lines.append(f"Its Python stack:\n{stack}" if stack else "It left no Python stack.")
    return "\n".join(lines)


def _explain_kill(watch: Watch, name: str) -> str:
    memory = _pool.memory()
    cgroup, kills, before = memory.cgroup(), memory.oom_kills(), watch.oom_kills_at_start
    whose = "cgroup's" if cgroup else "machine's"
    if kills is None or before is None:
        return f"{name} got SIGKILL. The cause is unknown: this kernel does not count OOM kills."
    if kills <= before:
        return (
            f"{name} got SIGKILL, and the cause is unknown. The kernel's OOM killer is ruled out:"
            f" the {whose} oom_kill count did not rise. That leaves kill -9, a job scheduler, or a"
            " daemon such as earlyoom or systemd-oomd."
        )
    room = cgroup or memory.host()
    limit = "the cgroup's memory limit" if cgroup else "the machine's memory, with no cgroup limit,"
    return (
        f"{name} ran out of memory: it got SIGKILL, and the {whose} oom_kill count rose by"
        f" {kills - before} while this loader ran; {limit} is {amount(room.limit)}.\n"
        + usage.describe(watch, room, after_kill=True)
    )
