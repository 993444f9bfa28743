"""What the diagnostics cost a healthy job: one with a large trainer, and one with many loaders.

The cost is far below the machine's drift. So one process has loaders of each kind, and reads them
in short turns. The loop's step sleeps, as one on a GPU does. Without diagnostics, workers also
take no measurements for `epoch_report`.
"""

import itertools
import os
import statistics
import time
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psutil
import torch
from torch.utils.data import DataLoader, TensorDataset

import shmpool
from measure import isolated
from report import table
from shmpool._diagnostics.vitals import Gauges

TRAINER_BYTES = 10 * 10**9
PERIODS, STEPS = 8, 100  # a period has ten turns, each of that many steps
STEP = 0.002  # seconds
STOCK, WITHOUT, WITH = "stock", "shmpool without diagnostics", "shmpool"


def start(kind: str, loaders: int, workers: int) -> Iterator[Any]:
    """The iterators, in the order in which the loop is to read them."""
    os.environ["SHMPOOL_DIAGNOSE"] = "off" if kind == WITHOUT else "on"
    if kind != STOCK:
        shmpool.enable()
    rows = TensorDataset(torch.ones(1, 1024).expand(10**6, -1))
    loader = DataLoader(rows, 16, num_workers=workers, multiprocessing_context="fork")
    with mock.patch.object(Gauges, "read", (lambda *_: None) if kind == WITHOUT else Gauges.read):
        live = [iter(loader) for _ in range(loaders)]
    for batches in live * workers:
        next(batches)
    return itertools.cycle(live)


def turn(live: Iterator[Any]) -> tuple[float, float, float]:
    """The mean time of a step and of its next(), and the slowest next(), in milliseconds."""
    waits, began = [], time.perf_counter()
    for batches in itertools.islice(live, STEPS):
        asked = time.perf_counter()
        next(batches)
        waits.append(1000 * (time.perf_counter() - asked))
        time.sleep(STEP)
    return 1000 * (time.perf_counter() - began) / STEPS, statistics.mean(waits), max(waits)


def compare(title: str, loaders: int, workers: int) -> list[list[str]]:
    live = {kind: start(kind, loaders, workers) for kind in (STOCK, WITHOUT, WITH)}
    turns: dict[str, list[tuple[float, float, float]]] = {kind: [] for kind in live}
    for _ in range(PERIODS):
        # Each of the two follows the other, and follows stock, equally often.
        for kind in [STOCK, WITHOUT, WITH, WITHOUT, WITH, STOCK, WITH, WITHOUT, WITH, WITHOUT]:
            turns[kind].append(turn(live[kind]))
    rows, slowest = [], {}
    for kind, found in turns.items():
        steps, waits, worst = zip(*found, strict=True)
        slowest[kind] = max(worst)
        figures = statistics.mean(steps), statistics.mean(waits), slowest[kind]
        rows.append([title, kind, *(f"{figure:.2f}" for figure in figures)])
    costs = [a[0] / b[0] - 1 for a, b in zip(turns[WITH], turns[WITHOUT], strict=True)]
    error = 2 * statistics.stdev(costs) / len(costs) ** 0.5
    cost = f"{statistics.mean(costs):+.1%} \N{PLUS-MINUS SIGN} {error:.1%}"
    return [*rows, [title, "the difference", cost, "", f"{slowest[WITH] - slowest[WITHOUT]:+.2f}"]]


def with_a_large_trainer() -> list[list[str]]:
    size = min(TRAINER_BYTES, psutil.virtual_memory().available * 2 // 3)
    held = b"x" * size  # in small pages, as Python's objects are
    return compare(f"{len(held) / 1e9:.0f} GB trainer, 8 workers", 1, 8)


def main() -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    rows = isolated(with_a_large_trainer) + isolated(lambda: compare("100 live loaders", 100, 1))
    print(table(["Job", "With", "A step, ms", "Its next(), ms", "Slowest next(), ms"], rows))


if __name__ == "__main__":
    main()
