"""Why a worker died."""

import shutil
import signal

from .._errors import amount
from .._runtime import runtime
from . import usage
from .watch import Watch

INTERRUPTED = 128 + signal.SIGINT  # the exit status of a worker that SIGINT has ended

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


def torchs_words(pid: int | None, code: int | None) -> str:
    """How stock torch begins its report, which programs and search engines know."""
    if code is not None and code < 0:
        return f"DataLoader worker (pid {pid}) is killed by signal: {signal.strsignal(-code)}."
    return f"DataLoader worker (pid(s) {pid}) exited unexpectedly"


def explain(watch: Watch, worker_id: int, pid: int | None, code: int | None) -> str:
    name = f"worker {worker_id} (pid {pid})"
    last_words = watch.stacks.last_words(worker_id) if watch.stacks else ""
    if code is None:
        return f"{name} left no exit status, so the cause is unknown."
    if code == INTERRUPTED:
        return (
            f"{name} exited with status {code}, as a worker does when it is interrupted by SIGINT"
            " (Ctrl-C). To go on after an interrupt, start a new epoch."
        )
    if code >= 0 and last_words:
        return f"{name} failed while starting, and exited with status {code}:\n{last_words}"
    if code >= 0:
        return (
            f"{name} exited with status {code}; no signal or OOM killer ended it. Code in it called"
            " exit, or it failed while starting; it may have said why on stderr, above."
        )
    if -code == signal.SIGKILL:
        return _explain_kill(watch, name)
    known = {each.value: f"{each.name}, " for each in signal.Signals}
    lines = [f"{name} died of signal {-code} ({known.get(-code, '')}{signal.strsignal(-code)})."]
    if -code not in _MEANINGS:
        return f"{lines[0]} The sender is unknown; the OOM killer uses only SIGKILL."
    lines.append(_MEANINGS[signal.Signals(-code)])
    if -code == signal.SIGBUS:
        total, used, _ = shutil.disk_usage("/dev/shm")
        lines.append(f"/dev/shm has {amount(used)} in use of {amount(total)}.")
    lines.append(f"Its Python stack:\n{last_words}" if last_words else "It left no Python stack.")
    return "\n".join(lines)


def _explain_kill(watch: Watch, name: str) -> str:
    headroom = runtime.headroom()
    cgroup, kills, before = headroom.cgroup(), headroom.oom_kills(), watch.oom_kills_at_start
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
        f" {kills - before} while this loader ran; {limit} is {amount(room.limit)}.\n"
        + usage.describe(watch, room, after_kill=True)
    )
