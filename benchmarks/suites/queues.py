"""Arrays, tensors, frames and objects on pipes, queues and task pools.

Each message is made anew by its sender, except in a flood. The reader touches every page of it.
"""

import concurrent.futures
import dataclasses
import itertools
import mmap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import shmpool
from measure import FORK, consume, read_every_page
from suite import PAIR, SHMPOOL, Figures, Suite, Workload

BACKLOG, TENSOR_BACKLOG = 4, 8  # The maxsize of a queue.
FLOOD = 2000  # The messages that a sender puts on an unbounded queue without a pause.
TASKS = 64  # In one call of imap.
Make = Callable[[], Any]


class Plain:
    """`pack` runs in the sender, and `unpack` gives the reader what it reads."""

    def __init__(self, model: Any) -> None:
        self.queue: Callable[[int], Any] = FORK.Queue

    def pack(self, item: Any) -> Any:
        return item

    def unpack(self, message: Any) -> Any:
        return message


class Dejaq(Plain):
    def __init__(self, model: Any) -> None:
        from dejaq import DejaQueue

        self.queue = lambda _: DejaQueue(64 << 20)


class Ring(Plain):
    """The unsafe reference: each array is copied to the next slot, with no lock, hold or check."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        slots, flags = BACKLOG + 3, mmap.MAP_SHARED | mmap.MAP_POPULATE
        self.slots = [
            np.ndarray((slots, *part.shape), part.dtype, mmap.mmap(-1, slots * part.nbytes, flags))
            for part in self.parts(model)
        ]
        self.turns = itertools.cycle(range(slots))

    @staticmethod
    def parts(item: Any) -> list[Any]:
        return list(item.values()) if isinstance(item, dict) else [item]

    def pack(self, item: Any) -> Any:
        turn = next(self.turns)
        for slots, part in zip(self.slots, self.parts(item), strict=True):
            slots[turn] = part
        return turn

    def unpack(self, message: Any) -> Any:
        return [slots[message] for slots in self.slots]


def steps(make: Make, way: Plain) -> Iterator[Any]:
    def serve() -> None:
        while theirs.recv():
            theirs.send((way.pack(make()), 1.0, False))

    mine, theirs = FORK.Pipe()
    FORK.Process(target=serve, daemon=True).start()
    while True:
        mine.send(("step", 1))
        yield way.unpack(mine.recv()[0])


def queued(make: Make, way: Plain, backlog: int = BACKLOG) -> Iterator[Any]:
    def produce() -> None:
        while True:
            queue.put(way.pack(make()))

    queue = way.queue(backlog)
    FORK.Process(target=produce, daemon=True).start()
    while True:
        yield way.unpack(queue.get())


def flooded(make: Make, way: Plain) -> Iterator[Any]:
    """One object is put again and again, which costs stock's sender next to nothing.

    Each flood starts when the last has been read, or the backlog would fill the memory.
    """

    def produce() -> None:
        item = make()
        while asked.acquire():
            for _ in range(FLOOD):
                queue.put(item)

    queue, asked = way.queue(0), FORK.Semaphore(0)
    FORK.Process(target=produce, daemon=True).start()
    while True:
        asked.release()
        for _ in range(FLOOD):
            yield queue.get()


def new_pipes(make: Make, _way: Plain) -> Iterator[Any]:
    while True:
        mine, theirs = FORK.Pipe()
        with mine, theirs:
            mine.send(make())
            message = theirs.recv()
        yield message


class Task:
    work: Callable[..., Any]  # The fork passes it on, so that no task has to carry it.

    @staticmethod
    def run(*arguments: Any) -> Any:
        return Task.work(*arguments)


def results(make: Make, way: Plain) -> Iterator[Any]:
    Task.work = lambda: way.pack(make())
    with concurrent.futures.ProcessPoolExecutor(1, FORK) as executor:
        pending = [executor.submit(Task.run) for _ in range(2)]
        while True:
            pending.append(executor.submit(Task.run))
            yield way.unpack(pending.pop(0).result())


def arguments(make: Make, way: Plain) -> Iterator[Any]:
    Task.work = lambda message: read_every_page(way.unpack(message))
    pool = FORK.Pool(1)
    pending = [pool.apply_async(Task.run, (way.pack(make()),)) for _ in range(2)]
    while True:
        pending.append(pool.apply_async(Task.run, (way.pack(make()),)))
        yield pending.pop(0).get()


def mapped(make: Make, _way: Plain) -> Iterator[Any]:
    Task.work = lambda _: make()
    pool = FORK.Pool(1)
    try:
        while True:
            yield from pool.imap(Task.run, range(TASKS))
    finally:
        pool.close()
        pool.join()


def copier(model: Any) -> Make:
    if isinstance(model, dict):
        return lambda: {name: part.copy() for name, part in model.items()}
    if isinstance(model, tuple):
        return lambda: [tensor.clone() for tensor in model]
    return partial(bytes, model) if isinstance(model, bytearray) else model.copy


def row(
    name: str,
    title: str,
    carry: Callable[[Make, Plain], Iterator[Any]],
    make_model: Make,
    *others: str,
    read: Callable[[Any], Any] | None = None,
    target: float = 0,
) -> Workload:
    def measure(source: str, seconds: float) -> Figures:
        if source == SHMPOOL:
            shmpool.enable(size=0)
        model = make_model()
        stream = carry(copier(model), {"ring": Ring, "dejaq": Dejaq}.get(source, Plain)(model))
        stream = map(read, stream) if read else stream
        step = FLOOD if carry is flooded else TENSOR_BACKLOG
        consume(stream, seconds / 4, step)
        return {"per_s": consume(stream, seconds, step)["per_s"]}

    return Workload(name, title, measure, (*PAIR, *others), ["pandas"], target)


def ones(size: float) -> Make:
    return partial(np.ones, int(size), np.uint8)


def filled_bytes(size: float) -> Make:
    return lambda: bytearray(ones(size)())


def tensor(dtype: torch.dtype, *shape: int) -> Make:
    return lambda: (torch.ones(shape, dtype=dtype),)


def tiny_tensors() -> Any:
    return *(torch.ones(size) for size in (17, 6, 1, 17)), torch.ones(1, dtype=torch.bool)


def two_arrays() -> Any:
    return {"data": ones(11.2e6)(), "labels": ones(2.8e6)()}


def data_frame() -> Any:
    import pandas as pd

    return pd.DataFrame({name: np.ones(125_000) for name in "abcdefgh"})


def columns(frame: Any) -> list[Any]:
    return [frame[name].to_numpy() for name in frame]


@dataclasses.dataclass
class Detection:
    number: int
    label: str
    score: float


def detections() -> list[Detection]:
    return [Detection(number, f"class {number % 80}", number / 2000) for number in range(2000)]


large, small = partial(row, target=10), partial(row, target=0.95)
shared = partial(queued, backlog=TENSOR_BACKLOG)
OVER_A_PIPE, UNBOUNDED = "for each step, over a `Pipe`", "on an unbounded `Queue`"
WORKLOADS = [
    large("frame", f"A 0.9 MB frame {OVER_A_PIPE}", steps, ones(921_600), "ring"),
    large("results", "Executor results of 15 MB", results, ones(15e6), "ring"),
    large("arguments", "`Pool` arguments of 12 MB", arguments, ones(12e6), "ring"),
    large("dicts", "Dicts of 14 MB on a `Queue`", queued, two_arrays, "ring", "dejaq"),
    large("frames", "Data frames of 8 MB on a `Queue`", queued, data_frame, "dejaq", read=columns),
    large("bytes", "`bytes` of 3 MB on a `Queue`", queued, filled_bytes(3e6), "dejaq"),
    small("small", f"A 17-byte observation {OVER_A_PIPE}", steps, ones(17), "ring"),
    small("numbers", "Three numbers at a time on a `Queue`", queued, lambda: [1, 2, 3]),
    small("tiny", "Five tiny tensors on a `Queue`", shared, tiny_tensors),
    large("tensor", "A tensor of 0.5 MB on a `Queue`", shared, tensor(torch.uint8, 3, 360, 480)),
    large("clip", "A tensor of 7 MB on a `Queue`", shared, tensor(torch.uint8, 48, 3, 224, 224)),
    large("imap", "Tensors of 0.8 MB from `Pool.imap`", mapped, tensor(torch.float32, 4, 224, 224)),
    *(
        small(f"flood{kib}", f"A flood of {kib} KiB arrays {UNBOUNDED}", flooded, ones(kib << 10))
        for kib in (5, 20, 80)
    ),
    small("floodbytes", f"A flood of 20 KB `bytes` {UNBOUNDED}", flooded, filled_bytes(20e3)),
    small("dataclasses", "A list of 2,000 dataclasses over a `Pipe`", steps, detections, read=len),
    small("pipes", "Making, using once and closing a `Pipe`", new_pipes, lambda: [1], read=len),
]
SUITES = {"queues": Suite(WORKLOADS, seconds=0.4)}
