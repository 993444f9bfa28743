"""What a release and a worker's start cost while a program keeps many small tensors."""

import gc
import statistics
import time
import timeit
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

import shmpool
from suite import STOCK, Figures, Suite, Workload


def keep(count: int, source: str, _seconds: float) -> Figures:
    if source == STOCK:
        # Stock torch cannot keep this many received tensors, so it keeps ordinary ones.
        kept = [torch.ones(1) for _ in range(count)]
        return {"start_ms": start_ms()}
    shmpool.enable()
    indices: Any = range(count // 1000)
    kept = list(DataLoader(indices, num_workers=2, collate_fn=lambda _: torch.ones(1000).split(1)))
    assert shmpool.stats().live_blocks == count
    start, began = start_ms(), time.perf_counter()
    kept.clear()
    assert shmpool.stats().live_blocks == 0
    return {"release_us": 1e6 * (time.perf_counter() - began) / count, "start_ms": start}


def start_ms() -> float:
    """An epoch of two workers that send nothing."""
    gc.freeze()
    indices: Any = range(2)
    loader = DataLoader(indices, num_workers=2, collate_fn=len)
    times = timeit.repeat(lambda: list(loader), setup=gc.enable, number=1, repeat=9)
    return 1000 * statistics.median(times)


COUNTS = (1000, 100_000, 1_000_000)
WORKLOADS = [Workload(f"keep{count}", f"{count:,}", partial(keep, count)) for count in COUNTS]
SUITES = {"holds": Suite(WORKLOADS, rounds=1)}
