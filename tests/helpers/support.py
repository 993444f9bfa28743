"""Datasets whose contents follow from an index, and ways to run code in a new interpreter."""

import contextlib
import functools
import inspect
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

HELPERS = Path(__file__).parent
TESTS = HELPERS.parent
ROOT = TESTS.parent
MIB = 1 << 20
FEW_CORES = "ignore:This DataLoader will create"
START_METHODS = ["fork", "spawn", "forkserver"]


def pattern(index, size=4096):
    """`size` bytes that no other index gives at any position."""
    return torch.arange(size // 4, dtype=torch.int32).mul_(7).add_(index)


class Numbered(Dataset):
    def __init__(self, length, size=4096, visit=None):
        self.length, self.size, self.visit = length, size, visit

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.visit:
            self.visit(index)
        return pattern(index, self.size), index


class Made(Dataset):
    """Each item is ``make(index)``."""

    def __init__(self, make, length=1):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def stack(samples):
    """A custom collate, whose output is private memory."""
    rows, labels = zip(*samples, strict=True)
    return torch.stack(rows), torch.tensor(labels)


def unchanged(item):
    return item


def loader(dataset, batch_size=2, **options):
    return DataLoader(dataset, batch_size, **{"num_workers": 2, "timeout": 60, **options})


def items(make, length=1, **options):
    """A loader that sends each ``make(index)`` as it is, from a forked worker."""
    defaults = {"num_workers": 1, "collate_fn": unchanged, "multiprocessing_context": "fork"}
    return loader(Made(make, length), None, **defaults | options)


def check(batch):
    """Check a batch of Numbered, and return its indices."""
    rows, labels = batch
    for row, label in zip(rows, labels.tolist(), strict=True):
        assert torch.equal(row, pattern(label, row.nbytes))
    return labels.tolist()


def check_epoch(batches, length):
    assert [index for batch in batches for index in check(batch)] == list(range(length))


def churn(size=4096):
    """Reuse whatever is free in the pool, many times over."""
    for batch in items(lambda _: torch.full((size // 2,), -1, dtype=torch.int32), 40):
        assert (batch == -1).all()


def place_of(address):
    """The inode and the offset of a mapped file's byte, which are the same in every process."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address < end and int(inode):
            return int(inode), int(offset, 16) + address - start
    raise AssertionError(f"no file is mapped at {address:#x}")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run(*command, env=None, within=(), status=0, timeout=150):
    """Run a command with none of our variables but `env`; return its stdout and its stderr."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("SHMPOOL")}
    with subprocess.Popen(
        [*within, *map(str, command)],
        env=clean | {"PYTHONPATH": str(HELPERS), "PYTHONWARNINGS": FEW_CORES} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert status is None or process.returncode == status, f"{process.returncode}\n{out}\n{err}"
    return out, err


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def call(function, *arguments, **options):
    """Call a test module's function in a new interpreter."""
    file = Path(inspect.getfile(function))
    code = (
        f"import sys; sys.path.insert(0, {str(file.parent)!r}); import {file.stem};"
        f" {file.stem}.{function.__name__}(*{arguments!r})"
    )
    return python("-c", code, **options)


def after(setup):
    """For `within`: a shell runs `setup`, then the command."""
    return ["bash", "-c", f'{setup} && exec "$@"', "-"]


@functools.cache
def small_shm():
    """For `within`: a 64 MB /dev/shm, as in a default Docker container."""
    prefix = ["unshare", "-rm", *after("mount -t tmpfs -o size=64m shm /dev/shm")]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user may not mount a tmpfs in a namespace of its own")
    return prefix
