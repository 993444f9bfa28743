"""One measurement, in a process of its own so that no source warms or fragments the next."""

import contextlib
import gc
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil
import torch

from sources import SOURCES, Job
from workloads import Repeated, Workload

T = TypeVar("T")


class Case(NamedTuple):
    workload: Workload
    source: str
    workers: int = 2
    persistent: bool = True


def isolated(function: Callable[[], T]) -> T:
    """Return the result of calling `function` in a forked child."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=lambda: writer.send(function()))
    child.start()
    writer.close()
    try:
        return reader.recv()  # type: ignore[no-any-return]
    finally:
        child.join()


def measure(case: Case, seconds: float) -> dict[str, float]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    gc.freeze()  # or a full collection of torch's own objects lands in one source's timing
    shared_before = psutil.virtual_memory().shared
    workload = case.workload
    dataset = Repeated(workload.make_samples(), workload.batches * workload.batch_size)
    job = Job(dataset, workload.batch_size, workload.collate, case.workers, case.persistent)
    source = SOURCES[case.source](job)
    memory = warm_up(source, shared_before)
    waits: list[float] = []
    began, cpu = time.perf_counter(), time.process_time()
    while time.perf_counter() - began < seconds:
        waits += epoch(source)
    return memory | {
        "batches_per_s": len(waits) / (time.perf_counter() - began),
        "trainer_cpu_ms": 1000 * (time.process_time() - cpu) / len(waits),
        "p99_wait_ms": 1000 * float(np.percentile(waits, 99)),
    }


def epoch(source: Iterable[Any]) -> list[float]:
    waits, asked = [], time.perf_counter()
    for batch in source:
        waits.append(time.perf_counter() - asked)
        read_every_page(batch)
        asked = time.perf_counter()
    return waits


def read_every_page(batch: Any) -> None:
    if isinstance(batch, torch.Tensor):
        batch = batch.numpy()
    if isinstance(batch, np.ndarray):
        batch.ravel()[:: 4096 // batch.itemsize].tobytes()
    elif isinstance(batch, dict | list | tuple):
        for part in batch.values() if isinstance(batch, dict) else batch:
            read_every_page(part)


def warm_up(source: Iterable[Any], shared_before: int) -> dict[str, float]:
    """Run an untimed epoch, and sample memory during it since sampling would disturb timing.

    PSS misses shared memory that nobody has mapped, such as stock's batches in flight. The
    footprint is private memory plus the growth of the machine's shared memory.
    """
    pss, footprint, done = [0], [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.005):
            figures = [rollup(p.pid) for p in [psutil.Process(), *psutil.Process().children()]]
            pss.append(sum(each.get("Pss:", 0) for each in figures))
            shared = psutil.virtual_memory().shared - shared_before
            footprint.append(sum(each.get("Pss_Anon:", 0) for each in figures) + shared)

    sampler = threading.Thread(target=sample)
    sampler.start()
    epoch(source)
    done.set()
    sampler.join()
    return {"peak_pss_mib": max(pss) / 2**20, "peak_footprint_mib": max(footprint) / 2**20}


def rollup(pid: int) -> dict[str, int]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup") as lines:
        return {
            words[0]: 1024 * int(words[1]) for words in map(str.split, lines) if words[-1] == "kB"
        }
    return {}
