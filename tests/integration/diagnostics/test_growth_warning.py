"""Workers whose private memory keeps growing are warned of once, and healthy ones never."""

import os
import shutil
import time

import numpy as np
import pytest
import torch

import shmpool
from forked import Warnings, fork, in_fork
from support import MIB, call, items

GROWING = "private memory keeps growing"
RECORDS = []

pytestmark = pytest.mark.usefixtures("no_pool_yet")


def leak(kept, _):
    kept.append(b"x" * (4 * MIB))


def leak_tensors(kept, _):
    kept.append(torch.ones(4 * MIB, dtype=torch.uint8))


def load_a_table_once(kept, index):
    if index == 0:
        kept.append(b"x" * (300 * MIB))
    kept[1:] = [torch.ones((1 + index * 7 % 8) * MIB, dtype=torch.uint8)]


def meet_a_huge_sample_now_and_then(kept, index):
    """Each is larger than the last, so a worker that kept their memory would keep growing."""
    count = 3 + index // 5 if index % 20 == 10 else 1
    pieces = [b"x" * (15 * MIB) for _ in range(count)]
    kept[:] = [len(pieces)]


def fill_the_pool(*_):
    """The trainer keeps these, so the worker touches ever more shared pages but no private ones."""
    return torch.ones(2 * MIB, dtype=torch.uint8)


def read_a_list(_, index):
    """Reading an object writes to its count of references, which copies its page."""
    time.sleep(0.12)  # Copies show once in each pass over a worker's pages, which takes seconds.
    return sum(map(len, RECORDS[index * 1000 : (index + 1) * 1000]))


def warnings_in_a_job_that_does(work, batches, diagnose):
    def make(index):
        time.sleep(0.04)
        return index, work(kept, index)

    kept = []
    if work is read_a_list:
        RECORDS.extend(b"x" * (4000 + number % 2) for number in range(1000 * batches))
    os.environ["SHMPOOL_DIAGNOSE"] = diagnose
    shmpool.enable(size="4MiB")
    with Warnings() as warnings:
        received = list(items(make, batches))
    assert [index for index, _ in received] == list(range(batches))
    return warnings.containing(GROWING)


def side_by_side(cases, batches):
    """Each job mostly waits, so they run at once. A case is (work, diagnose, warnings)."""

    def start(work, diagnose, expected):
        def one():
            found = warnings_in_a_job_that_does(work, batches, diagnose)
            assert len(found) == expected, (work.__name__, diagnose, found)
            assert all("leak" in each and "SharedList" in each and "iB" in each for each in found)

        return fork(one)

    def job():
        pids = [start(*case) for case in cases]
        assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * len(cases)

    in_fork(job, seconds=150)


def test_leak_is_warned_of_once_and_a_healthy_job_is_not():
    side_by_side(
        [(leak, "on", 1), (load_a_table_once, "on", 0), (meet_a_huge_sample_now_and_then, "on", 0)],
        150,
    )


@pytest.mark.long
@pytest.mark.parametrize(
    "case",
    [(leak_tensors, "on", 1), (leak, "off", 0), (fill_the_pool, "on", 0), (read_a_list, "on", 1)],
    ids=["tensors", "diagnosis_off", "shared_pages", "copied_dataset"],
)
def test_only_private_growth_is_warned_of_and_only_with_diagnosis_on(case):
    side_by_side([case], 300)


def count_warnings_of_a_reader_and_of_a_leak(path):
    def read_rows(_, index):
        return int(rows[index, ::4096].sum())

    rows = np.memmap(path, np.uint8, "r").reshape(-1, 4 * MIB)
    for work, batches in ((read_rows, len(rows)), (leak, 300)):
        print(len(warnings_in_a_job_that_does(work, batches, "on")), flush=True)


@pytest.mark.long
@pytest.mark.timeout(300)
@pytest.mark.skipif(not shutil.which("runsc"), reason="gVisor's runsc is not installed")
def test_under_gvisor_reading_a_memmap_is_no_leak(tmp_path):
    (path := tmp_path / "rows").touch()
    os.truncate(path, 600 * MIB)
    options = [f"--root={tmp_path}", "--network=none", "--ignore-cgroups", "--rootless"]
    within = [shutil.which("runsc"), *options, "do"]
    out, _ = call(count_warnings_of_a_reader_and_of_a_leak, str(path), within=within, timeout=280)
    assert out.split() == ["0", "1"]
