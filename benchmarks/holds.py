"""What allocation, release and worker start cost while a program keeps many small tensors."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

import shmpool
from measure import isolated, prepare
from report import short, table
from shmpool._runtime import runtime

COUNTS = (1000, 100_000, 1_000_000)
FIGURES = {
    "allocate_us": "Allocate and free a block, µs",
    "release_us": "Drop a kept tensor, µs",
    "start_ms": "Start and stop 2 workers, ms",
    "stock_start_ms": "The same on stock, with private tensors",
}


def row(count: int) -> list[str]:
    figures = isolated(lambda: pooled(count)) | isolated(lambda: private(count))
    return [f"{count:,}", *(short(figures[name]) for name in FIGURES)]


def pooled(count: int) -> dict[str, float]:
    shmpool.enable()
    kept = list(thousands(count))
    pool = runtime.batch_pool
    assert pool is not None and shmpool.stats().live_blocks == count
    start = start_seconds()
    block = median_seconds(lambda: [len(pool.allocate(64)) for _ in range(10_000)]) / 10_000
    began = time.perf_counter()
    kept.clear()
    assert shmpool.stats().live_blocks == 0
    release = (time.perf_counter() - began) / count
    return {"allocate_us": 1e6 * block, "release_us": 1e6 * release, "start_ms": 1e3 * start}


def private(count: int) -> dict[str, float]:
    """Stock torch cannot keep this many received tensors, so it keeps ordinary ones."""
    kept = [torch.ones(1) for _ in range(count)]
    start = start_seconds()
    del kept
    return {"stock_start_ms": 1e3 * start}


def thousands(count: int) -> DataLoader[Any]:
    indices: Any = range(count // 1000)
    return DataLoader(indices, num_workers=2, collate_fn=lambda _: torch.ones(1000).split(1))


def start_seconds() -> float:
    """An epoch of two workers that send nothing."""
    gc.freeze()
    indices: Any = range(2)
    return median_seconds(lambda: list(DataLoader(indices, num_workers=2, collate_fn=len)))


def median_seconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


if __name__ == "__main__":
    prepare()
    print(table(["Tensors kept", *FIGURES.values()], map(row, COUNTS)))
