"""What the kernel says of a worker. The worker reads it between two batches, within a budget.

So nothing interrupts the dataset, an idle worker costs nothing, and the trainer opens no file.
"""

import dataclasses
import marshal
import mmap
import os
import resource
import threading
import time

from ..._base.config import Settings
from ..._base.interrupts import ignoring
from .. import proc
from ..memory.private import PrivateMemory
from . import cores

_MILLISECOND = 10**6
_BUDGET = 1 / 400  # of a worker's time, for each of the three kinds of reading
_FIRST_FOOTPRINT = 32 << 20  # until a worker has touched this much, its page faults say enough
_LONGEST_STEP = 0.0005  # seconds
_LONGEST_PAUSE = 1000 * _MILLISECOND  # under gVisor a step is slow, and a leak must still show


@dataclasses.dataclass
class Vitals:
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

    @staticmethod
    def unpack(packed: bytes) -> "Vitals":
        return Vitals(*marshal.loads(packed))


class VitalsReader:
    """`read` is to be called once the worker has been busy for `due` in this epoch.

    So a worker with little to do takes few readings. Times are in nanoseconds.
    """

    def __init__(self, settings: Settings) -> None:
        self._reads_memory = settings.diagnose
        self._reads_cores = settings.diagnose or settings.log  # the log's advice needs them
        self._vitals = Vitals()
        self.packed = marshal.dumps(())
        self.due = self._cores_due = self._memory_due = self._began = 0
        self._first_peak = self._touched = 0
        self._memory = PrivateMemory()
        self._quota: cores.Quota | None = None
        self._throttled_before = 0
        self._cpu_before = 0.0, 0.0
        self._threads_before: dict[int, list[int]] = {}
        self._waits: dict[int, int] = {}  # also of the threads that have ended

    def begin_epoch(self, now: int) -> None:
        used = resource.getrusage(resource.RUSAGE_SELF)
        self._began, self.due, self._cores_due = now, 0, 50 * _MILLISECOND
        # A worker that is gone by then does not pay for a footprint.
        self._memory_due = self._memory_due or now + 400 * _MILLISECOND
        self._cpu_before, self._first_peak = used[:2], self._first_peak or used.ru_maxrss
        # A thread's counts start at zero, so after a fork there is nothing to take off.
        has_run = sum(self._cpu_before) > 0.05
        self._threads_before = _schedules() if self._reads_cores and has_run else {}
        self._waits = {}
        self._throttled_before = self._quota.throttled_ns() if self._quota else 0
        vitals = self._vitals
        vitals.span, vitals.core_wait, vitals.throttled, vitals.threads = 0, 0, 0, 1

    def read(self, now: int, busy: int) -> None:
        self.due = busy + 8 * _MILLISECOND
        if self._reads_cores and busy >= self._cores_due:
            began = time.thread_time_ns()
            self._read_cores(now)
            # What a young worker's first steps cost says nothing about the later ones.
            pause = min(busy, int((time.thread_time_ns() - began) / _BUDGET))
            self._cores_due = busy + max(50 * _MILLISECOND, pause)
        used = resource.getrusage(resource.RUSAGE_SELF)
        # Each page that a process gains costs it a fault, or raises its peak if it is a huge one.
        touched = used.ru_minflt * mmap.PAGESIZE + ((used.ru_maxrss - self._first_peak) << 10)
        enough = max(
            _FIRST_FOOTPRINT, self._touched + (0 if self._memory.bytes is None else 1 << 20)
        )
        if self._reads_memory and touched >= enough:
            self.due = min(self.due, busy + _MILLISECOND)
            if now >= self._memory_due:
                self._touched = touched
                self._read_memory(now)
        vitals = self._vitals
        vitals.user_cpu = used.ru_utime - self._cpu_before[0]
        vitals.system_cpu = used.ru_stime - self._cpu_before[1]
        vitals.private_bytes = self._private(used.ru_minflt, used.ru_maxrss)
        self.packed = marshal.dumps(tuple(vars(vitals).values()))

    def _private(self, faults: int, peak_kib: int) -> int:
        if (private := self._memory.bytes) is not None:
            return private
        return min(max(faults * mmap.PAGESIZE, (peak_kib - self._first_peak) << 10), peak_kib << 10)

    def _read_cores(self, now: int) -> None:
        if self._quota is None and self._vitals.span > 0:  # not at first: it takes a millisecond
            self._quota = cores.Quota()
            self._throttled_before = self._quota.throttled_ns()
        own = {threading.get_native_id(), *(each.native_id for each in threading.enumerate())}
        vitals, threads = self._vitals, 1
        for thread, (ran, waited) in _schedules().items():
            ran_before, waited_before = self._threads_before.get(thread, (0, 0))
            self._waits[thread] = waited - waited_before
            is_busy = ran - ran_before + self._waits[thread] > (now - self._began) / 10
            threads += is_busy and thread not in own
        if threads > vitals.threads == 1:
            vitals.thread_remedies = cores.thread_remedies()
        vitals.span, vitals.core_wait = (now - self._began) / 1e9, sum(self._waits.values()) / 1e9
        vitals.cpus, vitals.threads = tuple(os.sched_getaffinity(0)), threads
        if self._quota is not None:
            vitals.quota = self._quota.cores
            vitals.throttled = (self._quota.throttled_ns() - self._throttled_before) / 1e9

    def _read_memory(self, now: int) -> None:
        """Each call takes one short step, so that no batch is held up for long."""
        began, is_routine = time.thread_time_ns(), self._memory.bytes is not None
        self._memory.advance(_LONGEST_STEP)
        pause = (time.thread_time_ns() - began) / _BUDGET if is_routine else 30 * _MILLISECOND
        self._memory_due = now + min(int(pause), _LONGEST_PAUSE)


def _schedules() -> dict[int, list[int]]:
    """For each thread, how long it has run, and how long it has waited for a core."""
    threads = []
    with ignoring(OSError):
        threads = os.listdir("/proc/self/task")
    found = {int(each): proc.numbers(f"/proc/self/task/{each}/schedstat")[:2] for each in threads}
    return {thread: times for thread, times in found.items() if len(times) == 2}
