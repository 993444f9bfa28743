"""What one or more epochs of a loader came to."""

import dataclasses
from collections import Counter

from ..activity import WorkerTotals
from .vitals import Vitals


@dataclasses.dataclass(frozen=True)
class EpochReport:
    """The figures of one epoch of a loader. Times are in seconds.

    From `dataset_seconds` on they are summed over the workers, and include the batches that have
    been prefetched and have arrived. The reference describes each field.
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
    given_back_bytes: int = 0


EpochReport.__module__ = "shmpool"

_FIELDS = [field.name for field in dataclasses.fields(EpochReport)]
_SUMMED = [*_FIELDS[: _FIELDS.index("private_bytes")], "given_back_bytes"]


@dataclasses.dataclass
class Figures:
    """A report that has no advice yet, and what else the advice is drawn from."""

    name: str
    totals: EpochReport
    is_persistent: bool = False
    need: int = 0  # the size of pool at which no worker would have waited
    vitals: list[Vitals] = dataclasses.field(default_factory=list)
    # The rest add up.
    epochs: int = 1
    until_first_batch: float = 0  # the part of the loop's wait that no prefetching can hide
    trainer_cpu: float = 0
    throttled: float = 0
    busy_ns_by_worker: Counter[int] = dataclasses.field(default_factory=Counter)
    batches_by_worker: Counter[int] = dataclasses.field(default_factory=Counter)

    def add_costs(self, costs: dict[int, WorkerTotals]) -> None:
        each = costs.values()
        self.vitals = vitals = [Vitals.unpack(cost.vitals) for cost in each]
        self.totals = dataclasses.replace(
            self.totals,
            dataset_seconds=sum(cost.dataset_ns for cost in each) / 1e9,
            collate_seconds=sum(cost.collate_ns for cost in each) / 1e9,
            sending_seconds=sum(cost.send_ns for cost in each) / 1e9,
            held_back_seconds=sum(cost.waiting_ns for cost in each) / 1e9,
            core_wait_seconds=sum((one.core_wait for one in vitals), 0.0),
            user_cpu_seconds=sum((one.user_cpu for one in vitals), 0.0),
            system_cpu_seconds=sum((one.system_cpu for one in vitals), 0.0),
            uncopied_bytes=sum(cost.uncopied_bytes for cost in each),
            copied_bytes=sum(cost.copied_bytes for cost in each),
            pickled_bytes=sum(cost.pickled_bytes for cost in each),
            given_back_bytes=sum(cost.given_back_bytes for cost in each),
            private_bytes=sum(one.private_bytes for one in vitals),
        )
        self.throttled = max((one.throttled for one in vitals), default=0)
        for worker_id, cost in costs.items():
            self.busy_ns_by_worker[worker_id] = cost.dataset_ns + cost.collate_ns + cost.send_ns
            self.batches_by_worker[worker_id] = cost.batches

    def __add__(self, earlier: "Figures") -> "Figures":
        names = [field.name for field in dataclasses.fields(self)]
        own = names[names.index("epochs") :]
        sums = {name: getattr(self, name) + getattr(earlier, name) for name in own}
        totals = {
            name: getattr(self.totals, name) + getattr(earlier.totals, name) for name in _SUMMED
        }
        return dataclasses.replace(self, totals=dataclasses.replace(self.totals, **totals), **sums)
