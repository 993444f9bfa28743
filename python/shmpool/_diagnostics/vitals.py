"""What the kernel says of a worker. The worker reads it between two batches, within a budget.

So nothing interrupts the dataset, an idle worker costs nothing, and the trainer opens no file.
"""

import marshal
import mmap
import os
import resource
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from .._errors import ignoring
from . import cores, proc
from .footprint import Footprint

_MILLISECOND = 10**6
_BUDGET = 1 / 400  # of the cores' time, for each of the two kinds of reading, over all workers
_LONGEST_STEP = 0.0002  # seconds


class Vitals(NamedTuple):
    """Times are in seconds, since the epoch's first sample."""

    user_cpu: float = 0
    system_cpu: float = 0
    span: float = 0  # until the next few fields were read
    core_wait: float = 0  # summed over threads
    throttled: float = 0  # by the quota
    quota: float = 0  # in cores; zero if there is none
    cpus: tuple[int, ...] = ()  # those that it may run on
    threads: int = 1  # its own, and the busy ones that native code has started
    thread_remedies: str = ""
    private_bytes: int = 0
    grown_bytes: int = 0  # since an early moment of its life

    @staticmethod
    def unpack(packed: bytes) -> "Vitals":
        return Vitals(*marshal.loads(packed))


class Gauges:
    """`read` is to be called when `due` has come. Times are nanoseconds of time.monotonic()."""

    def __init__(self, count_processes: Callable[[], int]) -> None:
        self._count_processes = count_processes
        self._vitals = Vitals()
        self.packed = marshal.dumps(())
        self.due = self._cores_due = self._memory_due = self._began = 0
        self._footprint: Footprint | None = None
        self._maps: bytes | None = None
        self._quota: cores.Quota | None = None
        self._throttled_before = 0
        self._cpu_before = 0.0, 0.0
        self._threads_before: dict[int, list[int]] = {}
        self._waits: dict[int, int] = {}  # also of the threads that have ended

    def begin_epoch(self, now: int) -> None:
        self.due = self._began = now
        self._cores_due = max(self._cores_due, now + self._pause_after(_MILLISECOND // 5))
        # A worker that is gone by then does not pay for a footprint.
        self._memory_due = self._memory_due or now + self._pause_after(_MILLISECOND)
        self._cpu_before = resource.getrusage(resource.RUSAGE_SELF)[:2]
        # A thread's counts start at zero, so after a fork there is nothing to take off.
        self._threads_before = _schedules() if sum(self._cpu_before) > 0.05 else {}
        self._waits = {}
        self._throttled_before = self._quota.throttled_ns() if self._quota else 0
        self._vitals = self._vitals._replace(span=0, core_wait=0, throttled=0, threads=1)

    def read(self, now: int) -> None:
        self.due, began = now + self._pause_after(_MILLISECOND // 50), time.thread_time_ns()
        if now >= self._cores_due:
            self._read_cores(now)
            # What a young worker's first steps cost says nothing about the later ones.
            most = (now - self._began) // 1000 + _MILLISECOND // 5
            pause = self._pause_after(min(most, time.thread_time_ns() - began))
            self._cores_due = now + max(100 * _MILLISECOND, pause)
        if now >= self._memory_due:
            began = time.thread_time_ns()
            self._read_memory()
            has_figure = self._footprint is not None and self._footprint.private is not None
            cost = time.thread_time_ns() - began if has_figure else _MILLISECOND // 10
            self._memory_due = now + self._pause_after(cost)
        used = resource.getrusage(resource.RUSAGE_SELF)
        private = None if self._footprint is None else self._footprint.private
        if private is None:  # each page that a young process owns has cost it a fault
            private = min(used.ru_minflt * mmap.PAGESIZE, used.ru_maxrss << 10)
        self._vitals = self._vitals._replace(
            user_cpu=used.ru_utime - self._cpu_before[0],
            system_cpu=used.ru_stime - self._cpu_before[1],
            private_bytes=private,
        )
        self.packed = marshal.dumps(tuple(self._vitals))

    def _pause_after(self, cost: int) -> int:
        """Where there are more than two processes for each core, they share the budget."""
        cpus = len(self._vitals.cpus or os.sched_getaffinity(0))
        return int(cost / _BUDGET * max(1, self._count_processes() / (2 * cpus)))

    def _read_cores(self, now: int) -> None:
        if self._quota is None and self._vitals.span > 0:  # not at once: it takes a millisecond
            self._quota = cores.Quota()
            self._throttled_before = self._quota.throttled_ns()
        own = {threading.get_native_id(), *(each.native_id for each in threading.enumerate())}
        threads = 1
        for thread, (ran, waited) in _schedules().items():
            ran_before, waited_before = self._threads_before.get(thread, (0, 0))
            self._waits[thread] = waited - waited_before
            is_busy = ran - ran_before + self._waits[thread] > (now - self._began) / 10
            threads += is_busy and thread not in own
        remedies = self._vitals.thread_remedies
        if threads > self._vitals.threads == 1:
            remedies = cores.thread_remedies()
        self._vitals = self._vitals._replace(
            span=(now - self._began) / 1e9,
            core_wait=sum(self._waits.values()) / 1e9,
            cpus=tuple(os.sched_getaffinity(0)),
            threads=threads,
            thread_remedies=remedies,
        )
        if self._quota is not None and self._quota.cores:
            throttled = (self._quota.throttled_ns() - self._throttled_before) / 1e9
            self._vitals = self._vitals._replace(quota=self._quota.cores, throttled=throttled)

    def _read_memory(self) -> None:
        """Each call takes one short step, so that no batch is held up for long."""
        if self._footprint is not None:
            self._footprint.advance(_LONGEST_STEP)
            self._vitals = self._vitals._replace(grown_bytes=self._footprint.grown)
        elif self._maps is None:
            self._maps = proc.read("/proc/self/maps")
        else:
            self._footprint, self._maps = Footprint("self", self._maps), None


def _schedules() -> dict[int, list[int]]:
    """For each thread, how long it has run, and how long it has waited for a core."""
    threads = []
    with ignoring(OSError):
        threads = os.listdir("/proc/self/task")
    found = {int(each): proc.numbers(f"/proc/self/task/{each}/schedstat")[:2] for each in threads}
    return {thread: times for thread, times in found.items() if len(times) == 2}
