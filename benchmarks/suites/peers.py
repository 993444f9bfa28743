"""Other ways to bring a loader's batches from its workers, with the same samples in each batch."""

import itertools
import math
import mmap
import os
import zlib
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from suite import STOCK

AHEAD = 2  # The batches that each worker may have ready, as with DataLoader's prefetch_factor.
ALIGNMENT = 64


def on_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is dict:
        return {key: on_leaves(change, value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)([on_leaves(change, value) for value in tree])
    return change(tree)


def as_array(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.numpy()
    return (
        np.frombuffer(leaf, np.uint8) if isinstance(leaf, bytes | memoryview) else np.asarray(leaf)
    )


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    on_leaves(lambda leaf: found.append(as_array(leaf)), tree)
    return found


def checksums(batch: Any) -> list[int]:
    """They are sorted, because Grain sorts the keys of a dict."""
    return sorted(zlib.crc32(np.ascontiguousarray(leaf)) for leaf in leaves(batch))


def room_for_a_batch(row: Any, dataset: Any) -> int:
    sizes = (sum(leaf.nbytes + ALIGNMENT for leaf in leaves(each)) for each in dataset.samples)
    return math.ceil(row.batch_size * max(sizes) / mmap.PAGESIZE) * mmap.PAGESIZE


def spdl(row: Any, dataset: Any) -> Iterator[Any]:
    """Each worker has a pool of its own, and is used again in every epoch."""
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    class Share:
        def __init__(self, worker: int) -> None:
            size = row.batch_size
            self.starts = range(worker * size, len(dataset), row.workers * size)

        def __iter__(self) -> Iterator[Any]:
            for start in self.starts:
                yield row.collate([dataset[at] for at in range(start, start + row.batch_size)])

    start_silent_tracker()
    # Beside its buffer, a pool needs a segment for the worker to fill and one for the loop to read.
    workers = [
        iterate_in_subprocess(
            lambda worker=worker: Share(worker),
            buffer_size=AHEAD,
            mp_context="fork",
            arena=SharedMemorySegmentPool(room_for_a_batch(row, dataset), AHEAD + 2),
        )
        for worker in range(row.workers)
    ]
    while True:
        epoch = [iter(worker) for worker in workers]
        yield from map(next, itertools.islice(itertools.cycle(epoch), row.batches))
        for batches in epoch:
            next(batches, None)  # It is at its end.


def start_silent_tracker() -> None:
    """SPDL unregisters each segment twice, for which Python's tracker would print a traceback."""
    errors = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    resource_tracker.ensure_running()
    os.dup2(errors, 2)
    os.close(errors)


def grain(row: Any, dataset: Any) -> Iterator[Any]:
    """Grain moves only arrays through shared memory, and advises no threads for data in memory."""
    import grain

    samples = on_leaves(lambda x: x.numpy() if torch.is_tensor(x) else x, list(dataset.samples))
    # Its workers take samples in turn, where a DataLoader's take batches in turn.
    order = np.arange(len(dataset)).reshape(-1, row.workers, row.batch_size).swapaxes(1, 2)
    yield from (
        grain.MapDataset.source([samples[index % len(samples)] for index in order.flat])
        .repeat()
        .to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        .batch(row.batch_size, batch_fn=row.numpy_collate)
        .mp_prefetch(grain.MultiprocessingOptions(row.workers, per_worker_buffer_size=AHEAD))
    )


class Place(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: str
    is_tensor: bool


class Ring:
    """The unsafe reference: a worker writes each batch to its next slot, with no lock or check."""

    def __init__(self, row: Any, dataset: Any) -> None:
        self.inner, self.size, self.slots = row.collate, room_for_a_batch(row, dataset), AHEAD + 1
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        self.memory = mmap.mmap(-1, row.workers * self.slots * self.size, flags)
        self.turns, self.offset = itertools.cycle(range(self.slots)), 0

    def collate(self, samples: list[Any]) -> Any:
        worker = get_worker_info()
        assert worker is not None
        self.offset = (worker.id * self.slots + next(self.turns)) * self.size
        if self.inner in (default_collate, np.stack):
            return self.stack(samples)
        return on_leaves(self.copy, self.inner(samples))

    def stack(self, samples: Any) -> Any:
        """A plain stack is written straight to the slot."""
        first = samples[0]
        if isinstance(first, dict):
            return {key: self.stack([each[key] for each in samples]) for key in first}
        if isinstance(first, tuple):
            return [self.stack(part) for part in zip(*samples, strict=True)]
        if isinstance(first, int):
            return self.copy(torch.tensor(samples))
        place = self.take((len(samples), *first.shape), first)
        (torch.stack if place.is_tensor else np.stack)(samples, out=self.view(place))
        return place

    def copy(self, leaf: Any) -> Place:
        array = as_array(leaf)
        place = self.take(array.shape, leaf)
        np.ndarray(place.shape, place.dtype, self.memory, place.offset)[...] = array
        return place

    def take(self, shape: tuple[int, ...], like: Any) -> Place:
        dtype = as_array(like).dtype
        place = Place(self.offset, shape, dtype.str, torch.is_tensor(like))
        self.offset += math.ceil(math.prod(shape) * dtype.itemsize / ALIGNMENT) * ALIGNMENT
        return place

    def view(self, place: Place) -> Any:
        array = np.ndarray(place.shape, place.dtype, self.memory, place.offset)
        return torch.from_numpy(array) if place.is_tensor else array


def ring(row: Any, dataset: Any) -> Iterator[Any]:
    slots = Ring(row, dataset)
    for places in row.but(collate=slots.collate).stream(STOCK, dataset):
        yield on_leaves(slots.view, places)


STREAMS = {"spdl": spdl, "grain": grain, "ring": ring}
