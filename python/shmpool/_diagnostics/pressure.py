"""Warnings while there is still time: workers that keep growing, and a limit that is near.

Where the whole container is killed at its limit, nobody is left to report it afterwards.
"""

import itertools
import time
from collections.abc import Callable

import psutil

from .._errors import amount, ignoring
from .._runtime import runtime
from . import usage
from .watch import Watch

_THRESHOLD = 0.9
_NOTABLE_GROWTH = 256 << 20
_FEWEST_SAMPLES, _MOST_SAMPLES = 6, 64


class _Periodic:
    """Runs an action now and then, and spends at most 1% of the time on it if it can."""

    def __init__(self, least: float, most: float) -> None:
        self._least, self._most = least, most
        self.due = 0.0

    def run_if_due(self, now: float, action: Callable[[], None]) -> None:
        if now >= self.due:
            self.due = now + self._least
            began = time.thread_time()
            with ignoring(OSError, psutil.Error):
                action()
            self.due = max(self.due, now + min(100 * (time.thread_time() - began), self._most))


class Pressure:
    def __init__(self, watch: Watch) -> None:
        self._check_limit, self._limit = _LimitCheck(watch), _Periodic(0.1, 2)
        self._check_growth, self._growth = _GrowthCheck(watch), _Periodic(0.5, 0.5)
        self._growth.due = time.monotonic() + 0.5  # a short epoch pays nothing

    def check(self, now: float, is_warm: bool) -> None:
        """Call freely. A loader is warm once every worker has had time to fill its buffers."""
        self._limit.run_if_due(now, self._check_limit)
        if is_warm:
            self._growth.run_if_due(now, self._check_growth)


class _LimitCheck:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def __call__(self) -> None:
        room = None if "limit" in runtime.warned else runtime.headroom().cgroup()
        if room is None or room.available + room.doubtful > (1 - _THRESHOLD) * room.limit:
            return
        fate = (
            "all but stops the job" if room.throttles else "kills a process, or the whole container"
        )
        runtime.warn_once(
            "limit",
            lambda: (
                f"{amount(room.limit - room.available)} of the cgroup's memory limit of"
                f" {amount(room.limit)} is in use, page cache aside. At the limit the kernel"
                f" {fate}.\n{usage.describe(self._watch, room, after_kill=False)}"
            ),
        )


class _GrowthCheck:
    """Memory comes and goes with each batch, so it is the floor of the samples that must rise."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._samples: list[int] = []
        self._began = 0.0
        # A leak shows in figures that are cheap to read. A copied dataset shows only in how much
        # is still shared with the trainer, and reading that takes milliseconds for each GiB.
        self._inherited = 0
        self._update_inherited = _Periodic(0.4, 60)

    def _anonymous(self) -> int:
        pids = [worker.pid for worker in self._watch.workers.values()]
        return sum(usage.anonymous_memory(psutil.Process(pid)) for pid in pids)

    def _read_inherited(self) -> None:
        own = sum(usage.private_memory(self._watch.workers.values()))
        self._inherited = self._anonymous() - own

    def __call__(self) -> None:
        if "growth" in runtime.warned:
            return
        samples, workers = self._samples, self._watch.workers.values()
        self._began = self._began or time.monotonic()
        self._update_inherited.run_if_due(time.monotonic(), self._read_inherited)
        samples.append(self._anonymous() - self._inherited)
        if len(samples) > _MOST_SAMPLES:
            samples[:] = map(min, samples[::2], samples[1::2])
        if len(samples) < _FEWEST_SAMPLES:
            return
        edges = [len(samples) * third // 3 for third in range(4)]
        floors = [min(samples[start:end]) for start, end in itertools.pairwise(edges)]
        first, last = floors[0], min(samples[-2:])
        limit = (runtime.headroom().cgroup() or runtime.headroom().host()).limit
        steady = all(b - a > (last - first) / 8 for a, b in itertools.pairwise(floors))
        if steady and last - first >= min(_NOTABLE_GROWTH, limit // 8):
            runtime.warn_once(
                "growth",
                lambda: (
                    f"the workers' private memory keeps growing: from {amount(first)} to"
                    f" {amount(last)} in {time.monotonic() - self._began:.0f} s, over"
                    f" {len(workers)} worker(s), where the limit is {amount(limit)}. There are two"
                    f" likely causes. {usage.COPIED_DATASET} Or the dataset caches or leaks"
                    " something for each sample."
                ),
            )
