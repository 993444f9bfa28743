"""The one thing most worth changing about a loader, if its figures show one."""

import math
import os
import statistics

from ..._base.errors import amount
from .figures import Figures

_LARGE_PICKLE = 256 << 10  # bytes a batch
_FEWEST_BATCHES = 10
_NOTABLE_START = 0.1  # seconds
_BINDERS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def for_epoch(figures: Figures) -> str | None:
    totals = figures.totals
    if totals.workers == 0:
        return None
    if words := _about_the_start(figures):
        return words
    running = totals.seconds - figures.until_first_batch
    waited = totals.waited_seconds - figures.until_first_batch
    busy = totals.dataset_seconds + totals.collate_seconds + totals.sending_seconds
    has_run = figures.vitals and running > 0 and totals.seconds > totals.start_seconds
    if totals.batches < _FEWEST_BATCHES or not has_run:
        return None
    if waited < 0.05 * running:
        needed = max(1, math.ceil(1.5 * busy / (totals.seconds - totals.start_seconds)))
        if 2 * needed > totals.workers:
            return None
        return (
            f"use fewer workers, to save their memory. The loop hardly waited, and"
            f" num_workers={needed} would keep up."
        )
    if waited < 0.2 * running:
        return None
    if totals.held_back_seconds > 0.25 * running:
        size = f", so that the pool can have {amount(figures.need)}" if figures.need else ""
        return f"raise max_size or the memory limit{size}. Workers waited for room in the pool."
    cores = _Cores(figures)
    return (
        _about_pickling(figures, busy)
        or cores.about_affinity()
        or cores.about_threads()
        or cores.about_waiting()
        or _about_a_laggard(figures)
        or cores.about_workers(busy)
    )


def _about_the_start(figures: Figures) -> str | None:
    start, seconds = figures.totals.start_seconds, figures.totals.seconds
    if figures.is_persistent or start < max(_NOTABLE_START, seconds / 2):
        return None
    return (
        f"set persistent_workers=True. Starting the workers took {start:.2f} s of {seconds:.2f} s,"
        " and is repeated for each epoch. The catch is that workers then miss the changes that"
        " the trainer makes to the dataset between epochs."
    )


def _about_pickling(figures: Figures, busy: float) -> str | None:
    each = figures.totals.pickled_bytes / max(1, figures.batches_by_worker.total())
    if each < _LARGE_PICKLE or figures.totals.sending_seconds < 0.25 * busy:
        return None
    return (
        "return tensors or large numpy arrays in place of bytes, images, small arrays or lists."
        f" {amount(each)} of each batch is pickled, which costs several times as much."
    )


def _about_a_laggard(figures: Figures) -> str | None:
    paces = {
        worker: figures.busy_ns_by_worker[worker] / count / 1e6
        for worker, count in figures.batches_by_worker.items()
        if count > 0
    }
    if len(paces) < 2:
        return None
    slowest = max(paces, key=paces.__getitem__)
    usual = statistics.median(pace for worker, pace in paces.items() if worker != slowest)
    is_mostly_busy = figures.busy_ns_by_worker[slowest] >= 0.5e9 * figures.totals.seconds
    if paces[slowest] < 2 * usual or not is_mostly_busy:
        return None
    return (
        f"worker {slowest} lags, at {paces[slowest]:.0f} ms a batch where the others take"
        f" {usual:.0f} ms. Look at the samples or the shard that it gets, or set in_order=False."
    )


class _Cores:
    """For a loop that waits for data: did the workers have the cores that they asked for?"""

    def __init__(self, figures: Figures) -> None:
        totals, vitals = figures.totals, figures.vitals
        self._workers, self._seconds = totals.workers, totals.seconds - totals.start_seconds
        self._cpus = {cpu for each in vitals for cpu in each.cpus} or os.sched_getaffinity(0)
        self._most_threads = max(vitals, key=lambda each: each.threads)
        self._quota = max(each.quota for each in vitals)
        self._count = min(len(self._cpus), self._quota or math.inf)
        cpu = (totals.user_cpu_seconds + totals.system_cpu_seconds) / self._seconds
        self._used = cpu + figures.trainer_cpu / totals.seconds
        self._are_all_used = self._used > 0.8 * self._count
        span = sum(each.span for each in vitals)  # of the readings, which lag behind the epoch
        self._is_throttled = sum(each.throttled for each in vitals) > 0.2 * span > 0
        self._did_wait = self._is_throttled or sum(each.core_wait for each in vitals) > 0.2 * span
        wait = max(totals.core_wait_seconds, figures.throttled)
        self._wait = f"workers waited {wait:.1f} s for a core"

    def about_affinity(self) -> str | None:
        machine = os.cpu_count() or 1
        unbound = ("", "false", "none", "disabled")
        binders = [name for name in _BINDERS if os.environ.get(name, "").lower() not in unbound]
        # A place of OpenMP's is one core, which may have two CPUs.
        is_narrow = len(self._cpus) <= (2 if binders else 1) and len(self._cpus) < machine
        if not is_narrow or sum(map(bool, (binders, self._are_all_used, self._did_wait))) < 2:
            return None
        cause = (
            f"{binders[0]}={os.environ[binders[0]]}, with which OpenMP binds the trainer's thread,"
            " and workers inherit that. Unset it, or call os.sched_setaffinity in worker_init_fn"
            if binders
            else "taskset, a cpuset, or a scheduler that grants one CPU (Slurm --cpus-per-task)"
        )
        cpus = " and ".join(map(str, sorted(self._cpus)))
        return (
            f"let the workers use more cores. Their affinity allows only CPU {cpus}"
            f" of the machine's {machine}, and the {self._wait}. The likely cause is {cause}."
        )

    def about_threads(self) -> str | None:
        threads = self._most_threads.threads
        if threads < 2 or threads * self._workers <= self._count or not self._did_wait:
            return None
        return (
            f"limit each worker to one thread. Native code runs {threads} threads in each of"
            f" {self._workers} worker(s), on {self._count:g} cores, and the {self._wait}."
            " Set OMP_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1 and MKL_NUM_THREADS=1 before Python"
            f" starts. {self._most_threads.thread_remedies}"
        ).rstrip()

    def about_waiting(self) -> str | None:
        if self._is_throttled:
            return (
                "raise the CPU quota (docker run --cpus, Kubernetes resources.limits.cpu). The"
                f" {self._wait}, under a quota of {self._quota:g} cores; more of them would not"
                " help."
            )
        if not self._did_wait or self._are_all_used:
            return None
        return (
            f"give the job cores of its own. The {self._wait}, though the job got only"
            f" {self._used:.1f} of {self._count:g} cores: other processes are taking the rest."
        )

    def about_workers(self, busy: float) -> str | None:
        if self._are_all_used:
            if self._workers <= 2 * self._count:
                return None
            return (
                f"use fewer workers. {self._workers} of them take turns on {self._count:g} busy"
                " cores."
            )
        if busy < 0.6 * self._workers * self._seconds:
            return None
        return (
            f"use more workers. Every worker was busy, and the job used only {self._used:.1f} of"
            f" {self._count:g} cores."
        )
