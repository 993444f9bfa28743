"""How a stream of batches or messages is timed, and how the memory of a job is sampled."""

import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import psutil
import torch

from suite import Figures

T = TypeVar("T")
FORK = multiprocessing.get_context("fork")
MIB = 1 << 20
READY = b"ready\n"


def isolated(function: Callable[[], T]) -> T:
    """Return the result of calling `function` in a forked child, so that it warms nothing else."""
    reader, writer = FORK.Pipe(duplex=False)
    child = FORK.Process(target=lambda: writer.send(function()))
    child.start()
    writer.close()
    try:
        return reader.recv()  # type: ignore[no-any-return]
    except EOFError:
        raise ChildProcessError("the forked child ended without a result") from None
    finally:
        child.join()


def announce(**figures: float) -> None:
    """Give a program's figures to the harness, in one write, since ranks share their output."""
    if os.environ.get("SHMPOOL") == "1" and "shmpool" not in sys.modules:
        sys.exit(f"SHMPOOL=1 had no effect. Install shmpool for {sys.executable}.")
    os.write(1, f"{json.dumps(figures)}\n".encode())


def wait_for_turn() -> None:
    """Tell the harness that this program has prepared, and wait until it closes the input."""
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    os.write(1, READY)
    os.read(0, 1)


def consume(stream: Iterator[Any], seconds: float, step: int) -> Figures:
    """Read whole groups of `step` items until `seconds` have passed, and return what that took."""
    count, began, cpu = 0, time.perf_counter(), time.process_time()
    while not count or time.perf_counter() - began < seconds:
        for _ in range(step):
            read_every_page(next(stream))
        count += step
    took = time.perf_counter() - began
    return {"per_s": count / took, "cpu_ms": 1000 * (time.process_time() - cpu) / count}


def read_every_page(batch: Any) -> None:
    if isinstance(batch, torch.Tensor):
        batch = batch.numpy()
    if isinstance(batch, np.ndarray):
        rows = batch.ravel() if batch.flags.c_contiguous else batch
        rows[..., :: 4096 // batch.itemsize].tobytes()
    elif isinstance(batch, bytes | memoryview):
        bytes(batch[::4096])
    elif isinstance(batch, dict | list | tuple):
        for part in batch.values() if isinstance(batch, dict) else batch:
            read_every_page(part)


class Memory:
    """Samples of the memory of a process and its descendants, in MiB.

    The footprint is private memory plus the growth of the machine's shared memory. Unlike PSS, it
    includes shared memory that nobody has mapped, such as stock's batches in flight.
    """

    def __init__(self, pid: int | None = None) -> None:
        self.root = psutil.Process(pid)
        self.shared_before = psutil.virtual_memory().shared
        self.footprints: list[float] = []
        self.peak_rss = 0.0

    def sample(self) -> float:
        """Take a sample, and return its footprint."""
        tree = [rollup(each.pid) for each in (self.root, *self.root.children(recursive=True))]
        shared = psutil.virtual_memory().shared - self.shared_before
        footprint = (sum(each.get("Pss_Anon:", 0) for each in tree) + shared) / MIB
        self.peak_rss = max(self.peak_rss, sum(each.get("Rss:", 0) for each in tree) / MIB)
        self.footprints.append(footprint)
        return footprint

    @contextlib.contextmanager
    def sampling(self, interval: float) -> Iterator[None]:
        done = threading.Event()

        def repeat() -> None:
            with contextlib.suppress(psutil.NoSuchProcess):
                while not done.wait(interval):
                    self.sample()

        sampler = threading.Thread(target=repeat)
        sampler.start()
        try:
            yield
        finally:
            done.set()
            sampler.join()

    def peaks(self) -> Figures:
        return {"peak_footprint_mib": max(self.footprints), "peak_rss_mib": self.peak_rss}

    def median(self) -> float:
        return statistics.median(self.footprints)


def rollup(pid: int) -> dict[str, int]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup") as lines:
        return {
            words[0]: 1024 * int(words[1]) for words in map(str.split, lines) if words[-1] == "kB"
        }
    return {}
