"""What one or more epochs of a loader came to."""

import dataclasses
import statistics
from collections import defaultdict
from typing import Any

from ..activity import WorkerTotals
from .vitals import Vitals


@dataclasses.dataclass(frozen=True)
class EpochReport:
    """The figures of one epoch of a loader. Times are in seconds.

    The workers' figures are summed over them, and include the batches that have been prefetched
    and have arrived. docs/reports.md describes each field.
    """

    batches: int = 0
    seconds: float = 0.0
    waited_seconds: float = 0.0
    start_seconds: float = 0.0
    dataset_seconds: float = 0.0
    collate_seconds: float = 0.0
    sending_seconds: float = 0.0
    held_back_seconds: float = 0.0
    core_wait_seconds: float = 0.0
    user_cpu_seconds: float = 0.0
    system_cpu_seconds: float = 0.0
    uncopied_bytes: int = 0
    copied_bytes: int = 0
    pickled_bytes: int = 0
    private_bytes: int = 0
    workers: int = 0
    advice: str | None = None
    sampler_seconds: float = 0.0
    first_batch_seconds: float = 0.0
    slowest_sample_seconds: float = 0.0
    slowest_sample: int | str | None = None


EpochReport.__module__ = "shmpool"


@dataclasses.dataclass
class Figures:
    """A report that has no advice yet, and what else the advice is drawn from."""

    report: EpochReport
    name: str = ""  # of the dataset's class
    is_persistent: bool = False
    is_stream: bool = False
    need: int = 0  # the size of pool at which no worker would have waited
    vitals: list[Vitals] = dataclasses.field(default_factory=list)
    empty_workers: int = 0  # whose stream ended before its first batch
    epochs: int = 1
    first_wait_seconds: float = 0  # the wait for the first batch, less the sampler's part
    startup_seconds: float = 0  # the part of that which only new workers cost
    warmup_seconds: float = 0  # by which a typical worker's first sample outlasted its others
    outlier_seconds: float = 0  # in samples that took many times as long as the others
    receiving_seconds: float = 0
    trainer_cpu_seconds: float = 0
    throttled_seconds: float = 0
    # By worker. The time leaves out the warm-up and the outliers.
    work_seconds: dict[int, float] = dataclasses.field(default_factory=dict)
    batches: dict[int, float] = dataclasses.field(default_factory=dict)

    def add_workers(self, totals: dict[int, WorkerTotals]) -> None:
        """`totals` has at least one worker's."""
        each = totals.values()
        self.vitals = vitals = [Vitals.unpack(one.vitals) for one in each]
        slowest = max(each, key=lambda one: one.slowest_ns)
        self.report = dataclasses.replace(
            self.report,
            dataset_seconds=sum(one.dataset_ns for one in each) / 1e9,
            collate_seconds=sum(one.collate_ns for one in each) / 1e9,
            sending_seconds=sum(one.send_ns for one in each) / 1e9,
            held_back_seconds=sum(one.waiting_ns for one in each) / 1e9,
            core_wait_seconds=sum((one.core_wait for one in vitals), 0.0),
            user_cpu_seconds=sum((one.user_cpu for one in vitals), 0.0),
            system_cpu_seconds=sum((one.system_cpu for one in vitals), 0.0),
            uncopied_bytes=sum(one.uncopied_bytes for one in each),
            copied_bytes=sum(one.copied_bytes for one in each),
            pickled_bytes=sum(one.pickled_bytes for one in each),
            private_bytes=sum(one.private_bytes for one in vitals),
            slowest_sample_seconds=slowest.slowest_ns / 1e9,
            slowest_sample=slowest.slowest_index,
        )
        self.throttled_seconds = max(one.throttled for one in vitals)
        working = {worker: one for worker, one in totals.items() if one.batches}
        self.empty_workers = len(totals) - len(working)
        # A first sample that is slow in most workers is a warm-up, and in only a few an outlier.
        warmup = statistics.median_low([one.warmup_ns for one in working.values()] or [0])
        self.warmup_seconds = warmup / 1e9
        for worker, one in working.items():
            busy = one.dataset_ns + one.collate_ns + one.send_ns
            self.work_seconds[worker] = max(0, busy - one.warmup_ns - one.outlier_ns) / 1e9
            self.batches[worker] = one.batches
            self.outlier_seconds += (one.outlier_ns + max(0, one.warmup_ns - warmup)) / 1e9

    def __add__(self, earlier: "Figures") -> "Figures":
        """Times and counts add up. What describes a state is that of the later epoch."""
        slowest = max(self.report, earlier.report, key=lambda each: each.slowest_sample_seconds)
        report = _sums(self.report, earlier.report)
        report["private_bytes"] = self.report.private_bytes
        report["slowest_sample_seconds"] = slowest.slowest_sample_seconds
        report["slowest_sample"] = slowest.slowest_sample
        return dataclasses.replace(
            self,
            report=dataclasses.replace(self.report, **report),
            epochs=self.epochs + earlier.epochs,
            **_sums(self, earlier),
        )


def _sums(first: object, second: object) -> dict[str, Any]:
    sums: dict[str, Any] = {}
    for name, value in vars(first).items():
        if isinstance(value, dict):
            sums[name] = defaultdict(float, value)
            for worker, amount in getattr(second, name).items():
                sums[name][worker] += amount
        elif name.endswith(("seconds", "bytes", "batches")):
            sums[name] = value + getattr(second, name)
    return sums
