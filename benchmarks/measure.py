"""How any stream of batches or items is timed, and how a process tree's memory is read."""

import contextlib
import multiprocessing
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import psutil
import torch

T = TypeVar("T")
Figures = dict[str, float]
FORK = multiprocessing.get_context("fork")


def prepare() -> None:
    """Set up an interpreter whose forks will take measurements."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    multiprocessing.set_start_method("fork")
    torch.manual_seed(0)
    torch.set_num_threads(1)


def isolated(function: Callable[[], T]) -> T:
    """Return the result of calling `function` in a forked child, so that it warms nothing else."""
    reader, writer = FORK.Pipe(duplex=False)
    child = FORK.Process(target=lambda: writer.send(function()))
    child.start()
    writer.close()
    try:
        return reader.recv()  # type: ignore[no-any-return]
    finally:
        child.join()


def consume(stream: Iterator[Any], seconds: float, step: int) -> Figures:
    """Read whole groups of `step` items until `seconds` have passed, and return what that took."""
    waits: list[float] = []
    began, cpu = time.perf_counter(), time.process_time()
    while not waits or time.perf_counter() - began < seconds:
        for _ in range(step):
            asked = time.perf_counter()
            item = next(stream)
            waits.append(time.perf_counter() - asked)
            read_every_page(item)
    return {
        "per_s": len(waits) / (time.perf_counter() - began),
        "cpu_ms": 1000 * (time.process_time() - cpu) / len(waits),
        "p99_wait_ms": 1000 * float(np.percentile(waits, 99)),
    }


def read_every_page(batch: Any) -> None:
    if isinstance(batch, torch.Tensor):
        batch = batch.numpy()
    if isinstance(batch, np.ndarray):
        rows = batch.ravel() if batch.flags.c_contiguous else batch
        rows[..., :: 4096 // batch.itemsize].tobytes()
    elif isinstance(batch, bytes):
        batch[::4096]
    elif isinstance(batch, dict | list | tuple):
        for part in batch.values() if isinstance(batch, dict) else batch:
            read_every_page(part)


class PeakMemory:
    """The peaks of this process and its children, in MiB.

    The footprint is private memory plus the growth of the machine's shared memory. Unlike PSS, it
    includes shared memory that nobody has mapped, such as stock's batches in flight.
    """

    def __init__(self) -> None:
        self.shared_before = psutil.virtual_memory().shared
        self.figures: Figures = {}

    def sample(self) -> None:
        tree = [rollup(each.pid) for each in [psutil.Process(), *psutil.Process().children()]]
        shared = psutil.virtual_memory().shared - self.shared_before
        for name, size in {
            "peak_rss_mib": sum(each.get("Rss:", 0) for each in tree),
            "peak_footprint_mib": sum(each.get("Pss_Anon:", 0) for each in tree) + shared,
        }.items():
            self.figures[name] = max(self.figures.get(name, 0), size / 2**20)

    @contextlib.contextmanager
    def sampling(self, interval: float) -> Iterator[None]:
        done = threading.Event()

        def repeat() -> None:
            while not done.wait(interval):
                self.sample()

        sampler = threading.Thread(target=repeat)
        sampler.start()
        try:
            yield
        finally:
            done.set()
            sampler.join()


def rollup(pid: int) -> dict[str, int]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup") as lines:
        return {
            words[0]: 1024 * int(words[1]) for words in map(str.split, lines) if words[-1] == "kB"
        }
    return {}
