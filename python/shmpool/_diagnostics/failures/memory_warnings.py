"""Warnings while there is still time: workers that keep growing, and a limit that is near.

Where the whole container is killed at its limit, nobody is left to report it afterwards. The
workers and the housekeeping thread take the measurements, so the loop reads a file only to warn.
"""

import functools
import itertools

from ..._base import _core
from ..._base.errors import amount
from ..._base.interrupts import ignoring
from ..._base.runtime import runtime
from ..activity import WorkerTotals
from ..epochs.vitals import Vitals
from ..memory import containers, copies, usage
from .workers import WorkerGroup

_NOTABLE_GROWTH = 256 << 20
_LEAST_GROWTH = 16 << 20  # for which the limit is looked up
_FEWEST_SAMPLES, _MOST_SAMPLES = 6, 64
_BETWEEN_SAMPLES = 0.5  # seconds


class MemoryWarnings:
    """`check` is to be called when `due` has come."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self.due = self._sample_due = self._began = 0.0
        # These outlast an epoch, as persistent workers do.
        self._totals: dict[int, WorkerTotals] = {}
        self._samples: list[int] = []

    def check(self, now: float, is_warm: bool) -> None:
        """A loader is warm once every worker has had time to fill its buffers."""
        self.due = now + 0.1
        if "limit" not in runtime.warned and self._group.pool.is_nearly_full():
            with ignoring(OSError):
                _warn_of_limit(self._group)
        if is_warm and not self._began and self._group.is_new_interpreter(0):
            sizes = [_core.private_bytes(self._group.pid(each)) for each in self._group.workers]
            copies.warn_if_large(self._group.dataset, sizes)
        if is_warm and now >= self._sample_due and "growth" not in runtime.warned:
            self._sample_due, self._began = now + _BETWEEN_SAMPLES, self._began or now
            if (growth := self._steady_growth()) >= _LEAST_GROWTH:
                with ignoring(OSError):
                    self._warn_of_growth(growth, now - self._began)

    def _steady_growth(self) -> int:
        """Memory comes and goes with each batch, so it is the floor of the samples that counts."""
        self._totals.update(self._group.epochs.worker_totals)
        samples = self._samples
        samples.append(sum([each.grown_bytes for each in self._totals.values()]))
        if len(samples) > _MOST_SAMPLES:
            samples[:] = map(min, samples[::2], samples[1::2])
        if len(samples) < _FEWEST_SAMPLES or samples[-1] < _LEAST_GROWTH:
            return 0
        edges = [len(samples) * third // 3 for third in range(4)]
        floors = [min(samples[start:end]) for start, end in itertools.pairwise(edges)]
        growth = min(samples[-2:]) - floors[0]
        return growth if all(b - a > growth / 8 for a, b in itertools.pairwise(floors)) else 0

    @functools.cached_property
    def _limit(self) -> int:
        """It is looked up once, when the workers first seem to grow."""
        return (runtime.headroom().cgroup() or runtime.headroom().host()).limit

    def _warn_of_growth(self, growth: int, seconds: float) -> None:
        limit = self._limit
        if growth < min(_NOTABLE_GROWTH, limit // 8):
            return
        vitals = [Vitals.unpack(each.vitals) for each in self._totals.values()]
        last = max(growth, sum(each.private_bytes for each in vitals))
        runtime.warn_once(
            "growth",
            lambda: (
                f"the workers' private memory keeps growing: from {amount(last - growth)} to"
                f" {amount(last)} in {seconds:.0f} s, over {len(self._group.workers)} worker(s),"
                f" where the limit is {amount(limit)}. There are two likely causes."
                f" {usage.COPIED_DATASET} Or the dataset caches or leaks something for each sample."
                f" {containers.describe(self._group.dataset)}"
            ).rstrip(),
        )


def _warn_of_limit(group: WorkerGroup) -> None:
    room = runtime.headroom().cgroup()
    if room is None or room.available + room.doubtful > room.limit / 10:
        return  # the look that found it so is out of date
    fate = "all but stops the job" if room.throttles else "kills a process, or the whole container"
    runtime.warn_once(
        "limit",
        lambda: (
            f"{amount(room.limit - room.available)} of the cgroup's memory limit of"
            f" {amount(room.limit)} is in use, page cache aside. At the limit the kernel"
            f" {fate}.\n{usage.describe(room, group.all_pids(), False, group.dataset)}"
        ),
    )
