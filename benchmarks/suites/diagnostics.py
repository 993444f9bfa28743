"""What the diagnostics cost a healthy job: one with a large trainer, and one with many loaders.

The cost is far below the machine's drift. So one process has loaders of each kind, and reads them
in short turns. The loop's step sleeps, as one on a GPU does. The loaders without diagnostics
are started with SHMPOOL_DIAGNOSE=off.
"""

import itertools
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, TensorDataset

import shmpool
from suite import SHMPOOL, STOCK, Figures, Suite, Workload

TRAINER_BYTES = min(10 * 10**9, psutil.virtual_memory().available * 2 // 3)
PERIODS, STEPS = 8, 100  # A period has ten turns, each of that many steps.
STEP = 0.002  # In seconds.
WITHOUT, WITH = "without", "with"


def start(kind: str, loaders: int, workers: int) -> Iterator[Any]:
    """The iterators, in the order in which the loop is to read them."""
    os.environ["SHMPOOL_DIAGNOSE"] = "off" if kind == WITHOUT else "on"
    if kind != STOCK:
        shmpool.enable()
    rows = TensorDataset(torch.ones(1, 1024).expand(10**6, -1))
    loader = DataLoader(rows, 16, num_workers=workers, multiprocessing_context="fork")
    live = [iter(loader) for _ in range(loaders)]
    for batches in live * workers:
        next(batches)
    return itertools.cycle(live)


def turn(live: Iterator[Any]) -> tuple[float, float]:
    """The mean time of a step, and the slowest next(), in milliseconds."""
    waits, began = [], time.perf_counter()
    for batches in itertools.islice(live, STEPS):
        asked = time.perf_counter()
        next(batches)
        waits.append(1000 * (time.perf_counter() - asked))
        time.sleep(STEP)
    return 1000 * (time.perf_counter() - began) / STEPS, max(waits)


def compare(loaders: int, workers: int) -> Figures:
    live = {kind: start(kind, loaders, workers) for kind in (STOCK, WITHOUT, WITH)}
    turns: dict[str, list[tuple[float, float]]] = {kind: [] for kind in live}
    for _ in range(PERIODS):
        # Each of the two follows the other, and follows stock, equally often.
        for kind in [STOCK, WITHOUT, WITH, WITHOUT, WITH, STOCK, WITH, WITHOUT, WITH, WITHOUT]:
            turns[kind].append(turn(live[kind]))
    costs = [100 * (a[0] / b[0] - 1) for a, b in zip(turns[WITH], turns[WITHOUT], strict=True)]
    return {
        "cost_percent": statistics.mean(costs),
        "error_percent": 2 * statistics.stdev(costs) / len(costs) ** 0.5,
    } | {f"slowest_{kind}_ms": max(wait for _, wait in found) for kind, found in turns.items()}


def large_trainer(_source: str, _seconds: float) -> Figures:
    held = b"x" * TRAINER_BYTES  # It is in small pages, as Python's objects are.
    return compare(1, 8) | {"trainer_gb": len(held) / 1e9}


WORKLOADS = [
    Workload(
        "trainer",
        f"A trainer of {TRAINER_BYTES / 1e9:.0f} GB with 8 workers",
        large_trainer,
        [SHMPOOL],
    ),
    Workload("loaders", "100 live loaders", lambda *_: compare(100, 1), [SHMPOOL]),
]
SUITES = {"diagnostics": Suite(WORKLOADS, rounds=1)}
