"""The ways of getting batches that are compared. Each returns an iterable of one epoch."""

import functools
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import resource_tracker
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, default_collate, get_worker_info

import shmpool

STOCK = "file_descriptor"
PAIR = ("shmpool", STOCK)


class Job(NamedTuple):
    dataset: Any
    batch_size: int
    collate: Callable[[list[Any]], Any]
    workers: int
    persistent: bool

    def loader(self, collate: Callable[[list[Any]], Any] | None = None) -> DataLoader[Any]:
        return DataLoader(
            self.dataset,
            self.batch_size,
            collate_fn=collate or self.collate,
            num_workers=self.workers,
            persistent_workers=self.persistent,
        )

    def batch(self, number: int) -> Any:
        first = number * self.batch_size
        return self.collate([self.dataset[i] for i in range(first, first + self.batch_size)])

    def room(self) -> int:
        """Enough bytes for any one batch."""
        return int(1.25 * sum(leaf.nbytes + 64 for leaf in tree_leaves(self.batch(0)))) & -64


def with_strategy(name: str, job: Job) -> Iterable[Any]:
    torch.multiprocessing.set_sharing_strategy(name)
    return job.loader()


def with_pool(job: Job) -> Iterable[Any]:
    shmpool.enable()
    return job.loader()


def in_process(job: Job) -> Iterable[Any]:
    return job._replace(workers=0, persistent=False).loader()


def sending_nothing(job: Job) -> Iterable[Any]:
    return job.loader(len)


class Ring:
    """The unsafe reference: workers fill slots in turn, with no lock, hold or check."""

    SLOTS = 4

    def __init__(self, job: Job, deliver: bool = True) -> None:
        self.job, self.deliver = job, deliver
        self.room, self.turn, self.at = job.room(), 0, 0
        size = self.room * self.SLOTS * job.workers
        self.memory = mmap.mmap(-1, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.loader = job.loader(self.collate)

    def __iter__(self) -> Iterator[Any]:
        for message in self.loader:
            yield self.rebuild(message) if self.deliver else None

    def collate(self, samples: list[Any]) -> Any:
        worker = get_worker_info()
        assert worker is not None
        self.turn += self.deliver
        self.at = (worker.id * self.SLOTS + self.turn % self.SLOTS) * self.room
        if self.job.collate is default_collate:
            message = self.stack(samples)
        else:
            message = self.copy(self.job.collate(samples))
        return message if self.deliver else None

    def stack(self, samples: list[Any]) -> Any:
        first = samples[0]
        if isinstance(first, dict):
            return {key: self.stack([sample[key] for sample in samples]) for key in first}
        if isinstance(first, tuple | list):
            return [self.stack(list(column)) for column in zip(*samples, strict=True)]
        if not isinstance(first, torch.Tensor):
            return self.copy(torch.tensor(samples))
        slot = self.take(first.dtype, (len(samples), *first.shape), len(samples) * first.nbytes)
        torch.stack(samples, out=self.rebuild(slot))
        return slot

    def copy(self, batch: Any) -> Any:
        if isinstance(batch, dict):
            return {key: self.copy(value) for key, value in batch.items()}
        if isinstance(batch, tuple | list):
            return [self.copy(value) for value in batch]
        tensor = torch.as_tensor(batch)
        slot = self.take(tensor.dtype, tuple(tensor.shape), tensor.nbytes)
        self.rebuild(slot).copy_(tensor)
        return slot

    def take(self, dtype: torch.dtype, shape: tuple[int, ...], size: int) -> tuple[Any, ...]:
        offset, self.at = self.at, self.at + (size + 63 & -64)
        return dtype, shape, offset, size // dtype.itemsize

    def rebuild(self, message: Any) -> Any:
        if isinstance(message, dict):
            return {key: self.rebuild(value) for key, value in message.items()}
        if isinstance(message, list):
            return [self.rebuild(value) for value in message]
        dtype, shape, offset, count = message
        return torch.frombuffer(self.memory, dtype=dtype, count=count, offset=offset).view(shape)


class Spdl:
    """SPDL's segment pool serves one subprocess, so each worker gets its own."""

    def __init__(self, job: Job) -> None:
        from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

        # SPDL unregisters each segment twice, and the tracker would print a traceback for each.
        with open(os.devnull, "w") as nowhere:
            stderr = os.dup(2)
            os.dup2(nowhere.fileno(), 2)
            resource_tracker.ensure_running()
            os.dup2(stderr, 2)
        self.streams = [
            iterate_in_subprocess(
                functools.partial(Shard, job, worker),
                buffer_size=2,
                mp_context="fork",
                daemon=True,
                arena=SharedMemorySegmentPool(job.room() + (1 << 16), count=5),
            )
            for worker in range(job.workers)
        ]

    def __iter__(self) -> Iterator[Any]:
        running = [iter(stream) for stream in self.streams]
        while running:
            stream = running.pop(0)
            for batch in stream:
                yield batch
                running.append(stream)
                break


class Shard:
    def __init__(self, job: Job, worker: int) -> None:
        torch.set_num_threads(1)
        self.job, self.worker = job, worker

    def __iter__(self) -> Iterator[Any]:
        job = self.job
        return map(job.batch, range(self.worker, len(job.dataset) // job.batch_size, job.workers))


SOURCES: dict[str, Callable[[Job], Iterable[Any]]] = {
    "shmpool": with_pool,
    "file_descriptor": functools.partial(with_strategy, "file_descriptor"),
    "file_system": functools.partial(with_strategy, "file_system"),
    "num_workers=0": in_process,
    "SPDL": Spdl,
    "unsafe ring": Ring,
    "collate only": functools.partial(Ring, deliver=False),
    "send nothing": sending_nothing,
}
