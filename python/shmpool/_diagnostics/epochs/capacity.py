"""For workers that cannot keep up: whether more of them would help, and if not, what would."""

import math
import os

from .figures import Figures

MACHINE = os.cpu_count() or 1  # the C library opens a file for it, which the loop must not
_BINDERS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_MOST_WORKERS = 32  # that are advised in one step, since each of them takes memory
_COMPUTING = 0.8  # of the loading's time on a core; with less, what it waits for is a guess


class Capacity:
    def __init__(self, figures: Figures) -> None:
        report, vitals = figures.report, figures.vitals
        self._figures, self._workers = figures, report.workers
        self._cpus = {cpu for each in vitals for cpu in each.cpus} or os.sched_getaffinity(0)
        self._quota = max((each.quota for each in vitals), default=0)
        self._cores = min(len(self._cpus), self._quota or math.inf)
        self._cpu = report.user_cpu_seconds + report.system_cpu_seconds
        self._trainer_cores = figures.trainer_cpu_seconds / report.seconds
        running = report.seconds - report.start_seconds or report.seconds
        self._used = self._cpu / running + self._trainer_cores
        self._are_all_used = self._used > 0.8 * self._cores
        span = sum(each.span for each in vitals)  # of the readings, which lag behind the epoch
        self._is_throttled = sum(each.throttled for each in vitals) > 0.2 * span > 0
        self._did_wait = self._is_throttled or sum(each.core_wait for each in vitals) > 0.2 * span
        wait = max(report.core_wait_seconds, figures.throttled_seconds)
        self._wait = f"workers waited {wait:.1f} s for a core"

    def remedy(self) -> str:
        return self._affinity() or self._threads() or self._taken_cores() or self._worker_count()

    def workers_to_try(self, work: float, cpu: float) -> int:
        """For `work` seconds of loading, of which `cpu` were spent on a core."""
        report = self._figures.report
        own_time = report.seconds - report.waited_seconds + report.sampler_seconds
        to_keep_up = math.ceil(1.25 * work / max(own_time, 1e-6))
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        is_shared = ranks.isdecimal() and len(self._cpus) == MACHINE
        free = self._cores / max(1, int(ranks)) if is_shared else self._cores
        free -= self._trainer_cores if self._workers else 0
        to_fill_cores = round(free * work / max(cpu, 1e-6))
        batches = report.batches // self._figures.epochs
        most = max(2 * self._workers, 2 if cpu < _COMPUTING * work else _MOST_WORKERS)
        return min(to_keep_up, to_fill_cores, batches, most)

    def caveats(self, work: float, cpu: float) -> str:
        """For advice to use more workers."""
        guess = " If that is no faster, the samples wait for something shared, such as a lock."
        stream = " Each worker must read its own part of the stream, or samples will be repeated."
        return guess * (cpu < _COMPUTING * work) + stream * self._figures.is_stream

    def _affinity(self) -> str | None:
        unbound = ("", "false", "none", "disabled")
        binders = [name for name in _BINDERS if os.environ.get(name, "").lower() not in unbound]
        # A place of OpenMP's is one core, which may have two CPUs.
        is_narrow = len(self._cpus) <= (2 if binders else 1) and len(self._cpus) < MACHINE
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
            f" of the machine's {MACHINE}, and the {self._wait}. The likely cause is {cause}."
        )

    def _threads(self) -> str | None:
        if not self._did_wait:
            return None
        most = max(self._figures.vitals, key=lambda each: each.threads)
        if most.threads < 2 or most.threads * self._workers <= self._cores:
            return None
        return (
            f"limit each worker to one thread. Native code runs {most.threads} threads in each of"
            f" {self._workers} worker(s), on {self._cores:g} cores, and the {self._wait}."
            " Set OMP_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1 and MKL_NUM_THREADS=1 before Python"
            f" starts. {most.thread_remedies}"
        ).rstrip()

    def _taken_cores(self) -> str | None:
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
            f" {self._used:.1f} of {self._cores:g} cores: other processes are taking the rest."
        )

    def _worker_count(self) -> str:
        work = sum(self._figures.work_seconds.values())
        use = f"{self._used:.1f} of {self._cores:g} cores"
        if self._are_all_used and self._workers > 2 * self._cores:
            return (
                f"use fewer workers. {self._workers} of them take turns on {self._cores:g} busy"
                " cores."
            )
        if self._are_all_used or (count := self.workers_to_try(work, self._cpu)) <= self._workers:
            return f"make the samples cheaper. The job used {use}, and more workers would not help."
        doing = "waited, perhaps for storage" if self._cpu < _COMPUTING * work else "were busy"
        return (
            f"use more workers: try num_workers={count}. The workers {doing}, and the job used"
            f" only {use}.{self.caveats(work, self._cpu)}"
        )
