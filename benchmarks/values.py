"""Arrays, frames and bytes on pipes, queues and task pools. It prints a table.

Each message is made anew by its sender, and the reader touches every page of it.
"""

import argparse
import concurrent.futures
import functools
import itertools
import mmap
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import shmpool
from measure import FORK, consume, isolated, read_every_page
from report import spread, table

BACKLOG = 4
Make = Callable[[], Any]


class Plain:
    """`pack` runs in the sender, and `unpack` gives the reader what it reads."""

    def __init__(self, model: Any) -> None:
        self.queue = FORK.Queue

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


def environment(make: Make, way: Plain) -> Iterator[Any]:
    def serve() -> None:
        while theirs.recv():
            theirs.send((way.pack(make()), 1.0, False))

    mine, theirs = FORK.Pipe()
    FORK.Process(target=serve, daemon=True).start()
    while True:
        mine.send(("step", 1))
        yield way.unpack(mine.recv()[0])


def queued(make: Make, way: Plain) -> Iterator[Any]:
    def produce() -> None:
        while True:
            queue.put(way.pack(make()))

    queue = way.queue(BACKLOG)
    FORK.Process(target=produce, daemon=True).start()
    while True:
        item = way.unpack(queue.get())
        yield [item[name].to_numpy() for name in item] if isinstance(item, pd.DataFrame) else item


class Task:
    work: Callable[..., Any]  # the fork passes it on, so that no task has to carry it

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


class Row(NamedTuple):
    title: str
    carry: Callable[[Make, Plain], Iterator[Any]]
    model: Make
    others: tuple[str, ...] = ("unsafe ring",)


def ones(size: float) -> Any:
    return np.ones(int(size), np.uint8)


ROWS = {
    "frame": Row("A 0.9 MB frame for each step, over a `Pipe`", environment, lambda: ones(921_600)),
    "results": Row("Executor results of 15 MB", results, lambda: ones(15e6)),
    "arguments": Row("`Pool` arguments of 12 MB", arguments, lambda: ones(12e6)),
    "dicts": Row(
        "Dicts of 14 MB on a `Queue`",
        queued,
        lambda: {"data": ones(11.2e6), "labels": ones(2.8e6)},
        ("unsafe ring", "dejaq"),
    ),
    "frames": Row(
        "Data frames of 8 MB on a `Queue`",
        queued,
        lambda: pd.DataFrame({name: np.ones(125_000) for name in "abcdefgh"}),
        ("dejaq",),
    ),
    "bytes": Row("`bytes` of 3 MB on a `Queue`", queued, lambda: bytearray(ones(3e6)), ("dejaq",)),
    "small": Row(
        "A 17-byte observation for each step, over a `Pipe`", environment, lambda: ones(17)
    ),
    "numbers": Row("Three numbers at a time on a `Queue`", queued, lambda: [1, 2, 3], ()),
}
WAYS = {"stock": Plain, "shmpool": Plain, "unsafe ring": Ring, "dejaq": Dejaq}


def copy_of(model: Any) -> Any:
    if isinstance(model, dict):
        return {name: part.copy() for name, part in model.items()}
    return bytes(model) if isinstance(model, bytearray) else model.copy()


def rate(row: Row, source: str, seconds: float) -> float:
    if source == "shmpool":
        shmpool.enable(size=0)
    model = row.model()
    stream = row.carry(functools.partial(copy_of, model), WAYS[source](model))
    consume(stream, seconds / 3, 2 * BACKLOG)
    return consume(stream, seconds, BACKLOG)["per_s"]


def cells(row: Row, rounds: int, seconds: float) -> list[str]:
    sources = ["stock", "shmpool", *row.others]
    rates: dict[str, list[float]] = {source: [] for source in sources}
    for number in range(rounds):
        for source in sources[:: -1 if number % 2 else 1]:
            rates[source].append(isolated(functools.partial(rate, row, source, seconds)))
    base = statistics.median(rates["stock"])

    def cell(source: str) -> str:
        scaled = [each / (1 if source == "stock" else base) for each in rates[source]]
        return spread(statistics.median(scaled), min(scaled), max(scaled))

    return [row.title, *(cell(source) if source in rates else "" for source in WAYS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--sizes", nargs="+", type=int, help="time arrays of these KiB instead")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.45)
    options = parser.parse_args()
    rows = [ROWS[name] for name in options.rows]
    if options.sizes:
        rows = [
            Row(f"{size} KiB, {carry.__name__}", carry, functools.partial(ones, size << 10), ())
            for carry in (environment, queued)
            for size in options.sizes
        ]
    heads = ["Workload", "Stock, messages/s", *list(WAYS)[1:]]
    print(table(heads, (cells(row, options.rounds, options.seconds) for row in rows)))


if __name__ == "__main__":
    main()
