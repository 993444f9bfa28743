"""What the kernel says of a worker. The worker reads it between two batches, within a budget.

So nothing interrupts the dataset, an idle worker costs nothing, and the trainer opens no file.
"""

import marshal
import mmap
import os
import resource
import threading
import time
from typing import NamedTuple

from .._errors import ignoring
from . import cores, proc
from .footprint import Footprint

_MILLISECOND = 10**6
_BUDGET = 1 / 400  # of the worker's time
_FIRST_FOOTPRINT = 400 * _MILLISECOND  # a worker that lives for less does not pay for one


class Vitals(NamedTuple):
    """Times are in seconds, since the epoch's first sample."""

    user_cpu: float = 0
    system_cpu: float = 0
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

    def __init__(self) -> None:
        self._vitals = Vitals()
        self.packed = marshal.dumps(())
        self.due = self._files_due = self._began = self._born = 0
        self._footprint: Footprint | None = None
        self._quota: cores.Quota | None = None
        self._throttled_before = 0
        self._cpu_before = 0.0, 0.0
        self._threads_before: dict[int, list[int]] = {}
        self._waits: dict[int, int] = {}  # also of the threads that have ended

    def begin_epoch(self, now: int) -> None:
        self._began, self._born = now, self._born or now
        self.due, self._files_due = now, max(self._files_due, now + 50 * _MILLISECOND)
        self._cpu_before = resource.getrusage(resource.RUSAGE_SELF)[:2]
        self._threads_before, self._waits = _schedules(), {}
        self._throttled_before = self._quota.throttled_ns() if self._quota else 0
        self._vitals = self._vitals._replace(core_wait=0, throttled=0, threads=1)

    def read(self, now: int) -> None:
        self.due = now + 10 * _MILLISECOND
        if now >= self._files_due:
            began = time.thread_time_ns()
            self._read_cores(now)
            is_routine = self._read_memory(now)
            pause = (time.thread_time_ns() - began) / _BUDGET if is_routine else 0
            self._files_due = now + max(100 * _MILLISECOND, int(pause))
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

    def _read_cores(self, now: int) -> None:
        if self._quota is None:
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
            core_wait=sum(self._waits.values()) / 1e9,
            throttled=(self._quota.throttled_ns() - self._throttled_before) / 1e9,
            quota=self._quota.cores,
            cpus=tuple(os.sched_getaffinity(0)),
            threads=threads,
            thread_remedies=remedies,
        )

    def _read_memory(self, now: int) -> bool:
        """Returns False for the few steps up to the first figure, which are not spaced out."""
        if now < self._born + _FIRST_FOOTPRINT:
            return False
        if self._footprint is None:
            self._footprint = Footprint("self")
            return False
        is_first_pass = self._footprint.is_in_first_pass()
        self._footprint.advance(256 if is_first_pass else 128)
        self._vitals = self._vitals._replace(grown_bytes=self._footprint.grown)
        return not is_first_pass


def _schedules() -> dict[int, list[int]]:
    """For each thread, how long it has run, and how long it has waited for a core."""
    threads = []
    with ignoring(OSError):
        threads = os.listdir("/proc/self/task")
    found = {int(each): proc.numbers(f"/proc/self/task/{each}/schedstat")[:2] for each in threads}
    return {thread: times for thread, times in found.items() if len(times) == 2}
