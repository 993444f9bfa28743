"""One producer makes new tensors, and one consumer reads them from a Queue or from Pool.imap."""

import itertools
import mmap
from collections.abc import Callable, Iterator
from multiprocessing.queues import Queue
from typing import Any, NamedTuple

import torch

import shmpool
from measure import FORK, Figures, consume

BACKLOG = 8  # the queue's maxsize
TASKS = 64  # in one call of imap


class Item(NamedTuple):
    name: str
    title: str
    parts: tuple[tuple[tuple[int, ...], torch.dtype], ...]  # each tensor's shape and dtype
    by_imap: bool = False


STEP = (
    ((17,), torch.float32),
    ((6,), torch.float32),
    ((1,), torch.float32),
    ((17,), torch.float32),
    ((1,), torch.bool),
)
ITEMS = (
    Item("step", "five tiny tensors", STEP),
    Item("frame", "a 0.5 MB frame", (((3, 360, 480), torch.uint8),)),
    Item("clip", "a 7 MB clip", (((48, 3, 224, 224), torch.uint8),)),
    Item("imap", "Pool.imap results of 0.8 MB", (((4, 224, 224), torch.float32),), by_imap=True),
)


class Tensors:
    """`make` runs in the producer, and `open` gives the consumer what it reads."""

    def __init__(self, item: Item) -> None:
        self.models = [torch.ones(shape, dtype=dtype) for shape, dtype in item.parts]

    def make(self) -> Any:
        return [model.clone() for model in self.models]

    def open(self, message: Any) -> Any:
        return message


class Arrays(Tensors):
    def make(self) -> Any:
        return [tensor.numpy() for tensor in super().make()]


class Ring(Tensors):
    """The unsafe reference: each item is copied to the next slot, with no lock, hold or check."""

    SLOTS = BACKLOG + 2

    def __init__(self, item: Item) -> None:
        super().__init__(item)
        sizes = [model.nbytes + 63 & -64 for model in self.models]
        *self.offsets, self.room = itertools.accumulate(sizes, initial=0)
        self.memory = mmap.mmap(-1, self.room * self.SLOTS, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.turns = itertools.cycle(range(self.SLOTS))

    def make(self) -> Any:
        slot = next(self.turns)
        for place, tensor in zip(self.open(slot), super().make(), strict=True):
            place.copy_(tensor)
        return slot

    def open(self, message: Any) -> Any:
        start = message * self.room
        return [
            torch.frombuffer(
                self.memory, dtype=model.dtype, count=model.numel(), offset=start + offset
            ).view(model.shape)
            for model, offset in zip(self.models, self.offsets, strict=True)
        ]


SOURCES = {
    "shmpool": Tensors,
    "file_descriptor": Tensors,
    "file_system": Tensors,
    "numpy by value": Arrays,
    "unsafe ring": Ring,
}


def speed(item: Item, source: str, seconds: float) -> Figures:
    if source == "shmpool":
        shmpool.enable()
    elif source == "file_system":
        torch.multiprocessing.set_sharing_strategy(source)
    producer = SOURCES[source](item)
    messages = (through_imap if item.by_imap else through_queue)(producer.make)
    stream = map(producer.open, messages)
    consume(stream, 0.2, 2 * BACKLOG)
    return consume(stream, seconds, BACKLOG)


def through_queue(make: Callable[[], Any]) -> Iterator[Any]:
    queue = FORK.Queue(BACKLOG)
    producer = FORK.Process(target=produce, args=(make, queue))
    producer.start()
    try:
        while True:
            yield queue.get()
    finally:
        producer.kill()
        producer.join()


def produce(make: Callable[[], Any], queue: Queue) -> None:
    while True:
        queue.put(make())


def through_imap(make: Callable[[], Any]) -> Iterator[Any]:
    Task.make = make  # the fork passes it on, so that no task has to carry it
    pool = FORK.Pool(1)
    try:
        while True:
            yield from pool.imap(Task.run, range(TASKS))
    finally:
        pool.close()
        pool.join()


class Task:
    make: Callable[[], Any]

    @staticmethod
    def run(_: int) -> Any:
        return Task.make()
