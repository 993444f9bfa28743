"""Whole jobs whose workers start anew in each epoch, under each start method.

A job is three short epochs of training and validation, with four workers each time. It is timed
from its first `iter` to the end of its last epoch.
"""

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from measure import announce
from suite import Suite, Workload


class Images(Dataset[Any]):
    def __init__(self, count: int = 131_072) -> None:
        self.images = np.empty((count, 3, 32, 32), np.uint8)
        self.images[:] = np.arange(count).astype(np.uint8)[:, None, None, None]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        return torch.from_numpy(self.images[index]).float(), index % 256


class Reopening(Images):
    """Leaves an attribute out of its pickle, as a dataset with an open file does."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"file": None}


class Paths(Dataset[Any]):
    def __init__(self) -> None:
        self.samples = [(f"/data/train/n{n % 256:08}/{n:09}.jpg", n % 256) for n in range(400_000)]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        path, label = self.samples[index]
        return torch.full((3, 32, 32), float(path.split("/")[3][1:])), label


class Job(NamedTuple):
    title: str
    method: str
    dataset: Callable[[], Any]
    program: tuple[str, ...] = (__file__,)


JOBS = {
    "array": Job("`forkserver`, a 384 MiB array", "forkserver", Images),
    "paths": Job("`forkserver`, 400,000 paths and labels", "forkserver", Paths),
    "module": Job(
        "`forkserver` under `python -m`, a small dataset",
        "forkserver",
        lambda: Images(2048),
        ("-m", "starts"),
    ),
    "spawn": Job("`spawn`, a 384 MiB array", "spawn", Images),
    "getstate": Job("`forkserver`, a `__getstate__` and a 384 MiB array", "forkserver", Reopening),
}
WORKLOADS = [Workload(name, job.title, [*job.program]) for name, job in JOBS.items()]
# Stock's jobs take minutes together, and the gains are far above the drift, so one round is the
# default. Memory is sampled in every run of both sides.
SUITES = {"starts": Suite(WORKLOADS, rounds=1, sampling=0.5)}


def train(job: Job) -> None:
    dataset = job.dataset()
    options: Any = {"num_workers": 4, "multiprocessing_context": job.method}
    loaders = [
        DataLoader(dataset, 64, sampler=range(0, len(dataset), len(dataset) // count), **options)
        for count in (2048, 512)
    ]
    began, first = time.monotonic(), 0.0
    for loader in loaders * 3:
        for images, labels in loader:
            first = first or time.monotonic() - began
            assert torch.equal(images[:, 0, 0, 0].long(), labels)
    announce(began=began, seconds=time.monotonic() - began, first_seconds=first)


if __name__ == "__main__":
    train(JOBS[sys.argv[1]])
