"""What the suites of pipelines and of transport share: a loader over samples that repeat."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DataLoader, Dataset, default_collate

import shmpool
from measure import Memory, consume
from suite import PAIR, SHMPOOL, Figures, Workload

SETTLING_SECONDS = 0.2


class Repeated(Dataset[Any]):
    def __init__(self, samples: Sequence[Any], length: int) -> None:
        self.samples, self.length = samples, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.samples[index % len(self.samples)]


@dataclasses.dataclass(frozen=True)
class Batches:
    name: str
    title: str
    make_samples: Callable[[], Any]
    batch_size: int
    collate: Callable[[list[Any]], Any] = default_collate
    batches: int = 50  # In an epoch.
    cycle: int = 1  # Batches after which the work repeats, if some take much longer than others.
    workers: int = 2
    persistent: bool = True
    sampled: bool = False  # One whole epoch is read, and its memory is sampled throughout.

    def workload(self, sources: Sequence[str] = PAIR, **changes: Any) -> Workload:
        changed = dataclasses.replace(self, **changes)
        measure = changed.sampled_epoch if changed.sampled else changed.speed
        return Workload(changed.name, changed.title, measure, sources)

    def loader(self, source: str) -> DataLoader[Any]:
        dataset = Repeated(self.make_samples(), self.batches * self.batch_size)
        if source == SHMPOOL:
            shmpool.enable()
        workers = 0 if source == "num_workers=0" else self.workers
        return DataLoader(
            dataset,
            self.batch_size,
            collate_fn=self.collate,
            num_workers=workers,
            persistent_workers=self.persistent and workers > 0,
        )

    def speed(self, source: str, seconds: float) -> Figures:
        """Memory is sampled in the warm-up and at the end, since sampling disturbs the timing."""
        memory = Memory()
        epochs = itertools.repeat(self.loader(source))
        stream = itertools.chain.from_iterable(epochs)
        # The warm-up ends after every worker has started and has filled all its prefetched batches.
        with memory.sampling(0.005):
            consume(stream, 0, min(4 * self.workers, self.batches))
            consume(stream, SETTLING_SECONDS, self.workers)
        if self.persistent:
            # Workers finish in turn, so only whole rounds of them give a true rate.
            figures = consume(stream, seconds, max(2 * self.workers, self.cycle))
        else:
            # Starting the workers is part of the cost here, so only whole epochs count.
            stream = itertools.chain.from_iterable(epochs)
            figures = consume(stream, seconds, self.batches)
        memory.sample()
        return figures | memory.peaks()

    def sampled_epoch(self, source: str, _seconds: float) -> Figures:
        """Each source reads as many batches, since a worker's memory may grow with each one."""
        memory = Memory()
        stream = iter(self.loader(source))
        with memory.sampling(0.1):
            figures = consume(stream, 0, self.batches)
        memory.sample()
        return figures | memory.peaks() | {"median_mib": memory.median()}
