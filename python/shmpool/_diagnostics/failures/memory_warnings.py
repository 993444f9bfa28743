"""The one warning about memory, which comes while the job is heading for its limit.

Where the whole container is killed at its limit, nobody is left to report it afterwards. The
housekeeping thread looks at the headroom, so the loop reads a file only to word what it says.
"""

import dataclasses
import functools
import itertools
import math
import os

from ..._base import _core, log
from ..._base.errors import amount
from ..._base.interrupts import ignoring
from ..._base.runtime import runtime
from ..epochs.vitals import Vitals
from ..memory import containers, usage
from .workers import WorkerGroup

_TOPIC = "memory"
_BETWEEN_CHECKS = 0.25  # seconds, as between the looks at the headroom
_FEWEST_SAMPLES, _MOST_SAMPLES = 9, 96
_LEAST_COPIED = 16 << 20  # by each worker, before the log speaks of copies


@dataclasses.dataclass
class _Course:
    """How the headroom has gone since this process's first loader, over all loaders and epochs."""

    first: _core.MemoryLimit
    before: usage.Shares
    samples: list[int] = dataclasses.field(default_factory=list)  # the older, the further apart

    def add(self, headroom: int) -> None:
        samples, half = self.samples, _MOST_SAMPLES // 2
        samples.append(headroom)
        if len(samples) > _MOST_SAMPLES:
            samples[:half] = map(max, samples[:half:2], samples[1:half:2])

    def is_heading_for(self, limit: int, headroom: int) -> bool:
        """Whether the job has grown into the last tenth, or steadily by twice what is left."""
        if headroom <= limit / 10 and self.first.available - headroom >= limit / 20:
            return True
        counts = (_FEWEST_SAMPLES << each for each in range(5))
        return any(_steady_loss(self.samples[-count:]) > 2 * headroom for count in counts)


@functools.cache
def _course_of(pid: int) -> _Course:
    room = runtime.headroom().tightest()
    return _Course(room, usage.shares_before_workers(room))


def _steady_loss(samples: list[int]) -> int:
    """Memory comes and goes with each batch and epoch, so the highest headroom of a span counts."""
    if len(samples) < _FEWEST_SAMPLES:
        return 0
    edges = [len(samples) * third // 3 for third in range(4)]
    highest = [max(samples[start:end]) for start, end in itertools.pairwise(edges)]
    loss = highest[0] - max(samples[-2:])
    return loss if all(a - b > loss / 8 for a, b in itertools.pairwise(highest)) else 0


class MemoryWarnings:
    """It is made before the workers start. `check` is to be called when `due` has come."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._logs_copies = runtime.wants_log()
        self.due = math.inf
        with ignoring(OSError):
            self._course, self.due = _course_of(os.getpid()), 0.0

    def check(self, now: float, is_warm: bool) -> None:
        """A loader is warm once every worker has had time to fill its buffers."""
        self.due = now + _BETWEEN_CHECKS
        if self._logs_copies and "copies" not in runtime.warned:
            self._log_copies()
        if _TOPIC in runtime.warned:
            return
        limit, headroom = self._group.pool.last_headroom()
        if limit and is_warm:
            self._course.add(headroom)
        if limit and self._course.is_heading_for(limit, headroom):
            with ignoring(OSError):
                self._warn()

    def _warn(self) -> None:
        room, group, course = runtime.headroom().tightest(), self._group, self._course
        if not course.is_heading_for(room.limit, room.available + room.doubtful):
            return  # the look that found it so is out of date
        fate = "all but stops the job" if room.throttles else "kills a process, or the whole job"
        whose = "cgroup's memory limit" if "/memory." in room.source else "machine's memory"
        runtime.warn_once(
            _TOPIC,
            lambda: (
                f"this job's memory is heading for its limit. {amount(room.limit - room.available)}"
                f" of the {whose} of {amount(room.limit)} is in use, page cache aside. At the limit"
                f" the kernel {fate}. "
                + usage.describe_growth(room, group.all_pids(), course.before, group.dataset)
            ),
        )

    def _log_copies(self) -> None:
        totals = self._group.epochs.worker_totals.copy().values()
        private = [Vitals.unpack(each.vitals).private_bytes for each in totals]
        if max(private, default=0) < _LEAST_COPIED:
            return
        self._logs_copies = False
        if found := containers.find(self._group.dataset):
            runtime.warned.add("copies")
            log.info(containers.describe(found))
