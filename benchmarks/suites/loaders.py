"""What the suites of pipelines and of transport share: a loader over samples that repeat."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

import shmpool
from measure import Memory, consume
from suite import PAIR, SHMPOOL, Figures, Workload

SETTLING_SECONDS = 0.15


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
    least_seconds: float = 0  # For one measurement, if the suite's time would be too few batches.
    workers: int = 2
    persistent: bool = True

    def workload(self, method: str, sources: Sequence[str] = PAIR, target: float = 0) -> Workload:
        return Workload(self.name, self.title, getattr(self, method), sources, target=target)

    def but(self, **changes: Any) -> "Batches":
        return dataclasses.replace(self, **changes)

    def dataset(self) -> Repeated:
        return Repeated(self.make_samples(), self.batches * self.batch_size)

    def loader(self, source: str, dataset: Repeated) -> DataLoader[Any]:
        if source == SHMPOOL:
            shmpool.enable()
        elif source == "file_system":
            torch.multiprocessing.set_sharing_strategy(source)
        workers = 0 if source == "num_workers=0" else self.workers
        return DataLoader(
            dataset,
            self.batch_size,
            collate_fn=self.collate,
            num_workers=workers,
            persistent_workers=self.persistent and workers > 0,
        )

    def stream(self, source: str, dataset: Repeated) -> Iterator[Any]:
        return itertools.chain.from_iterable(itertools.repeat(self.loader(source, dataset)))

    def timed(self, stream: Iterator[Any], seconds: float) -> Figures:
        consume(stream, 0, self.workers)  # Every worker has started.
        consume(stream, SETTLING_SECONDS, self.workers)
        # Workers finish in turn, so only whole rounds of them give a true rate.
        return consume(stream, max(seconds, self.least_seconds), max(2 * self.workers, self.cycle))

    def speed(self, source: str, seconds: float) -> Figures:
        return self.timed(self.stream(source, self.dataset()), seconds)

    def epochs(self, source: str, seconds: float) -> Figures:
        """The speed of whole epochs, which includes the start of the workers."""
        return consume(self.stream(source, self.dataset()), seconds, self.batches)

    def footprint(self, source: str, _seconds: float) -> Figures:
        """Each source reads as many batches, since a worker's memory may grow with each one.

        No time is reported, because the sampling runs in the trainer and would count as its CPU.
        """
        memory = Memory()
        stream = self.stream(source, self.dataset())
        with memory.sampling(0.01 * self.workers):
            consume(stream, 0, self.batches)
        memory.sample()
        return memory.peaks() | {"median_mib": memory.median()}
