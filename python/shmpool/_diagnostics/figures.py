"""What one or more epochs of a loader came to. Times are in seconds."""

import dataclasses
from collections import Counter

from .activity import Cost


@dataclasses.dataclass
class Figures:
    name: str
    workers: int = 0
    private_bytes: int = 0
    # The rest add up.
    epochs: int = 1
    batches: int = 0
    seconds: float = 0
    startup: float = 0  # until the first batch
    waited: float = 0  # for the later ones
    dataset: float = 0
    collate: float = 0
    sending: float = 0
    held_back: float = 0
    user_cpu: float = 0
    system_cpu: float = 0
    trainer_cpu: float = 0
    uncopied_bytes: int = 0
    copied_bytes: int = 0
    pickled_bytes: int = 0
    busy_ns_by_worker: Counter[int] = dataclasses.field(default_factory=Counter)
    batches_by_worker: Counter[int] = dataclasses.field(default_factory=Counter)
    pickled_types: Counter[str] = dataclasses.field(default_factory=Counter)

    def add_cost(self, worker_id: int, cost: Cost) -> None:
        self.dataset += cost.dataset_ns / 1e9
        self.collate += cost.collate_ns / 1e9
        self.sending += cost.send_ns / 1e9
        self.held_back += cost.waiting_ns / 1e9
        self.uncopied_bytes += cost.uncopied_bytes
        self.copied_bytes += cost.copied_bytes
        self.pickled_bytes += cost.pickled_bytes
        self.busy_ns_by_worker[worker_id] += cost.dataset_ns + cost.collate_ns + cost.send_ns
        self.batches_by_worker[worker_id] += 1
        if cost.pickled_type is not None:
            self.pickled_types[cost.pickled_type] += 1

    def __add__(self, other: "Figures") -> "Figures":
        names = [field.name for field in dataclasses.fields(self)]
        summed = names[names.index("epochs") :]
        return dataclasses.replace(
            self, **{name: getattr(self, name) + getattr(other, name) for name in summed}
        )
