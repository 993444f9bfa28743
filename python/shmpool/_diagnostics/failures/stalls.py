"""Why a loader is still waiting. The worker may be healthy, so it is sent no signal."""

import os
import textwrap
import time
from collections.abc import Sequence

from ..._base import _core, log
from ..._base.activity import Activity, Awaited
from ..._base.errors import amount
from ..._base.interrupts import ignoring
from .. import activity, proc
from .stacks import Request
from .workers import WorkerGroup

FIRST_WARNING = 30.0  # seconds
_PAUSE = 0.05  # seconds, at least, between two calls of a Watch
_STILL_WAITING = (
    "shmpool: the loader has waited %.0f s, and goes on waiting, since a slow dataset looks the"
    " same as a stuck one.\n%s"
)
_MOST_DESCRIBED = 3
_SHORTEST_LOOK, _LONGEST_LOOK = 0.2, 1.5  # seconds
_PY_SPY = "To see where the worker is, run: py-spy dump --pid {}"
_STARTING = (
    "It has not finished starting. For that it imports the main script and unpickles the dataset."
    ' Keep the script\'s own work under `if __name__ == "__main__":`.'
)
_LEFT_BEHIND = (
    "When it was forked, the trainer had other threads, which a fork leaves behind: {}. If it is"
    " waiting for one of them, or for a lock that one held, pass"
    " multiprocessing_context='forkserver' to the loader."
)
_STATES = {
    "T": "a signal or a debugger has stopped it",
    "D": "it is waiting for a disk or a network file system",
}


class Watch:
    """Warns of a worker that makes no progress with the oldest batch, whatever the others send."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._state: object = None
        self.due = self._waited = self._next_warning = 0.0

    def look(self, now: float, all_awaited: Sequence[Awaited]) -> None:
        """To be called when `due` has come, while the loop waits."""
        if (state := self._state_of(all_awaited[0])) != self._state:
            self._state, self._waited, self._next_warning = state, 0.0, FIRST_WARNING
        else:  # a longer pause was one of the loop's own steps
            self._waited += min(now - self.due + _PAUSE, 4 * _PAUSE)
        self.due = now + _PAUSE
        if self._waited >= self._next_warning:
            self._next_warning = 3 * self._waited
            with ignoring(OSError):
                words = explain(self._group, all_awaited)
                if self._state_of(all_awaited[0]) == state:
                    log.logger.warning(_STILL_WAITING, self._waited, words)

    def _state_of(self, awaited: Awaited) -> object:
        member = self._group.member(awaited[0])
        return awaited, member and (member.batch, member.activity == Activity.IDLE)


def explain(group: WorkerGroup, all_awaited: Sequence[Awaited]) -> str:
    looks = [_Look(group, *awaited) for awaited in all_awaited[:_MOST_DESCRIBED]]
    deadline = time.monotonic() + _LONGEST_LOOK
    time.sleep(_SHORTEST_LOOK)
    while time.monotonic() < deadline and any(look.awaits_stack() for look in looks):
        time.sleep(0.02)
    lines = [look.describe() for look in looks]
    with ignoring(OSError):  # a stopped worker may have the pool's lock
        stats = group.pool.stats()
        used, reserved = amount(stats.used_bytes), amount(stats.reserved_bytes)
        lines.append(f"The pool has {used} in use of {reserved} reserved.")
    return "\n".join([*lines, *(_PY_SPY.format(look.pid) for look in looks[:1])])


class _Look:
    """At one worker, from its making until it is described."""

    def __init__(self, group: WorkerGroup, worker_id: int, batch: int | None) -> None:
        self._group, self._worker_id, self._batch = group, worker_id, batch
        self._member: _core.Member | None = group.member(worker_id)
        self.pid = group.pid(worker_id)
        self._began, self._cpu_before = time.monotonic(), self._status()[1]
        if self._member is not None and group.stacks is not None:
            self._member.ask_for_stack()

    def awaits_stack(self) -> bool:
        request = Request.NONE if self._member is None else self._member.stack_request
        return request in (Request.MADE, Request.WAITS_FOR_GIL)

    def describe(self) -> str:
        worker_id, batch, member = self._worker_id, self._batch, self._member
        owed = "the start of an epoch" if batch is None else f"batch {batch}"
        words = [f"worker {worker_id} (pid {self.pid}) owes {owed}."]
        has_begun = member is not None and (member.batch >= 0 or member.activity == Activity.IDLE)
        if not has_begun and self._group.is_new_interpreter(worker_id):
            words.append(_STARTING)
        if member is not None and member.activity > Activity.IDLE:
            task = self._group.name_task(worker_id, member.batch, member.position)
            words.append(f"It is {activity.describe(member.activity)}, at {task}.")
        else:
            if member is not None:
                words.append(f"It is {activity.describe(member.activity)}.")
            if batch is not None:
                words.append(f"It has yet to begin {self._group.name_task(worker_id, batch)}.")
        return " ".join(filter(None, [*words, self._use_of_cpu(), self._stack()]))

    def _stack(self) -> str:
        if self._member is None or self._group.stacks is None:
            return ""
        if self._member.stack_request == Request.ANSWERED:
            return f"Its Python stack:\n{self._group.stacks.answer(self._worker_id)}"
        if self._member.stack_request == Request.WAITS_FOR_GIL:
            return "Native code holds the GIL, so its Python stack cannot be read."
        return "It did not answer a request for its Python stack."

    def _use_of_cpu(self) -> str:
        state, cpu = self._status()
        if not state:
            return ""
        share = (cpu - self._cpu_before) / (time.monotonic() - self._began)
        if share >= 0.1 or state == "R":
            return f"It is using CPU ({share:.0%}): the work is slow, or in an endless loop."
        why = _STATES.get(state, "it is asleep, or waiting for I/O or a lock")
        call = proc.read(f"/proc/{self.pid}/wchan").decode(errors="replace").strip("0")
        words = f"It is not using CPU: {why}{f' (in the kernel: {call})' if call else ''}."
        threads = self._group.threads_at_fork.get(self._worker_id)
        if threads and state not in _STATES:
            words += " " + _LEFT_BEHIND.format(textwrap.shorten(", ".join(threads), 300))
        return words

    def _status(self) -> tuple[str, float]:
        """The letter for its state, and the seconds of CPU that it has used."""
        fields = proc.stat(self.pid)
        ticks = sum(map(int, fields[11:13]))
        return "".join(fields[:1]).upper(), ticks / os.sysconf("SC_CLK_TCK")
