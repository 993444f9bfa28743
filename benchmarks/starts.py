"""Whole jobs whose workers start anew in each epoch, under each start method.

A job is three short epochs of training and validation, with four workers each time. It is timed
from its first `iter` to the end of its last epoch. Where `make matrix` has installed Python 3.14,
the jobs run on that.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, Dataset

HERE = Path(__file__).resolve().parent


class Job(NamedTuple):
    title: str
    method: str
    dataset: str
    as_module: bool = False


JOBS = {
    "array": Job("`forkserver`, a 384 MiB array", "forkserver", "array"),
    "paths": Job("`forkserver`, 400,000 paths and labels", "forkserver", "paths"),
    "module": Job("`forkserver` under `python -m`, a small dataset", "forkserver", "small", True),
    "spawn": Job("`spawn`, a 384 MiB array", "spawn", "array"),
}


class Images(Dataset[Any]):
    def __init__(self, count: int) -> None:
        self.images = np.empty((count, 3, 32, 32), np.uint8)
        self.images[:] = np.arange(count).astype(np.uint8)[:, None, None, None]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        return torch.from_numpy(self.images[index]).float(), index % 256


class Paths(Dataset[Any]):
    def __init__(self) -> None:
        self.samples = [(f"/data/train/n{n % 256:08}/{n:09}.jpg", n % 256) for n in range(400_000)]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        path, label = self.samples[index]
        return torch.full((3, 32, 32), float(path.split("/")[3][1:])), label


def train(method: str, name: str) -> None:
    dataset = Paths() if name == "paths" else Images(131_072 if name == "array" else 2048)
    options = {"num_workers": 4, "multiprocessing_context": method}
    loaders = [
        DataLoader(dataset, 64, sampler=range(0, len(dataset), len(dataset) // count), **options)
        for count in (2048, 512)
    ]
    began, first = time.perf_counter(), None
    for loader in loaders * 3:
        for images, labels in loader:
            first = first or time.perf_counter() - began
            assert torch.equal(images[:, 0, 0, 0].long(), labels)
    print(json.dumps({"seconds": time.perf_counter() - began, "first": first}))


def anonymous_memory(process: psutil.Process) -> int:
    """Its share of the private memory that it has mapped."""
    try:
        text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    except OSError:
        return 0
    return 1024 * int((text.partition("Pss_Anon:")[2] or "0").split()[0])


def run(python: str, job: Job, pooled: bool, sampled: bool) -> dict[str, float]:
    program = ["-m", "starts"] if job.as_module else [__file__]
    command = [python, "-W", "ignore::UserWarning", *program, "--train", job.method, job.dataset]
    shared, peak = psutil.virtual_memory().shared, 0
    variables = os.environ | {"SHMPOOL": str(int(pooled))}
    with psutil.Popen(command, cwd=HERE, env=variables, stdout=subprocess.PIPE) as trainer:
        while sampled and trainer.poll() is None:
            private = sum(map(anonymous_memory, [trainer, *trainer.children(recursive=True)]))
            peak = max(peak, private + psutil.virtual_memory().shared - shared)
            time.sleep(0.1 if pooled else 0.2)
        return json.loads(trainer.communicate()[0]) | {"footprint": peak / 2**20}


def row(python: str, job: Job, rounds: int) -> str:
    """Sampling its memory slows a job. Stock's is long, and little slowed, so it runs only once."""
    print(job.title, file=sys.stderr)
    stock = run(python, job, pooled=False, sampled=True)
    footprint = run(python, job, pooled=True, sampled=True)["footprint"]
    runs = [run(python, job, pooled=True, sampled=False) for _ in range(rounds)]
    seconds, first = (statistics.median(each[key] for each in runs) for key in ("seconds", "first"))
    return (
        f"| {job.title} | {stock['seconds']:.1f} | {seconds:.1f} | {stock['seconds'] / seconds:.1f}"
        f" | {stock['first']:.1f}, {first:.1f} | {stock['footprint']:.0f}, {footprint:.0f} |"
    )


def main() -> None:
    installed = [*HERE.parent.glob(".envs/py3.14-*/bin/python"), sys.executable]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=1, help="of the timed runs with shmpool")
    parser.add_argument("--python", default=str(installed[0]), help="it must have shmpool")
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        train(*arguments.train)
        return
    version = subprocess.check_output([arguments.python, "--version"], text=True).strip()
    print(
        f"| Job, on {version} | Stock, s | shmpool, s | Times stock | First batch, s: stock,"
        " shmpool | Peak footprint, MiB: stock, shmpool |\n" + "| --- " * 6 + "|"
    )
    for name in arguments.jobs:
        print(row(arguments.python, JOBS[name], arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
