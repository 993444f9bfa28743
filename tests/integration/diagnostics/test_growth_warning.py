"""A job whose memory is heading for its limit is warned once, and a level one never.

The memory is really taken. A thread adds up the job's processes, as a cgroup of 1 GiB would.
"""

import contextlib
import os
import threading
import time

import psutil
import pytest
import torch

import shmpool
from forked import Warnings, fork, in_fork
from machines import GIB, Machine
from shmpool._base import log
from shmpool._base.runtime import runtime
from shmpool._diagnostics.memory.private import private_bytes
from support import MIB, Made, loader

HEADING = "heading for its limit"
STEPS = 150

pytestmark = pytest.mark.usefixtures("no_pool_yet")


def charge(machine, trainer, headroom, least):
    """Keep the made-up cgroup up to date, from outside the trainer."""
    first = None
    with contextlib.suppress(psutil.NoSuchProcess):
        while True:
            pids = [trainer.pid, *(each.pid for each in trainer.children())]
            used = sum(private_bytes(pid) for pid in pids)
            first = first or used
            machine.group(GIB, GIB - headroom + used - first)
            least.append(headroom - used + first)
            time.sleep(0.1)


class Job(Made):
    def __init__(self, work):
        super().__init__(None, STEPS)
        self.work, self.kept = work, []
        self.texts = [f"{n:04000}" for n in range(STEPS * 250 * (work is read_the_dataset))]

    def __getitem__(self, index):
        time.sleep(0.04)
        self.work(self, index)
        return index


def leak(job, _):
    job.kept.append(b"x" * MIB)


def leak_small_tensors(job, _):
    job.kept += [torch.ones(1000) for _ in range(230)]


def read_the_dataset(job, index):
    """Reading an object writes to its count of references, which copies its page."""
    return sum(len(each) for each in job.texts[index * 250 : (index + 1) * 250])


def load_a_table_once(job, index):
    if index == 20:
        job.kept.append(b"x" * (150 * MIB))


def come_and_go(job, index):
    job.kept[:] = [b"x" * (index % 20 * 7 * MIB)]


def rest(*_):
    pass


def run(folder, work, in_trainer, headroom, diagnose="on"):
    """Return the warnings, and the headroom that was left at each."""
    (machine := Machine(folder)).join(2)
    machine.group(GIB, GIB - headroom)
    runtime.headroom, job, left, found = machine.memory, Job(work), [], []
    os.environ["SHMPOOL_DIAGNOSE"] = diagnose
    shmpool.enable(size="4MiB")
    batches = iter(loader(job, None, num_workers=1, multiprocessing_context="fork"))
    threading.Thread(
        target=charge, args=(machine, psutil.Process(), headroom, left), daemon=True
    ).start()
    with Warnings() as warnings:
        for index in batches:
            in_trainer(job, index)
            found += [(each, left[-1]) for each in warnings.containing(HEADING)[len(found) :]]
    assert index == STEPS - 1
    return found


def side_by_side(tmp_path, checks):
    """Each job mostly waits, so they run at once."""

    def job():
        pids = [fork(lambda c=check: c(tmp_path / c.__name__)) for check in checks]
        assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * len(checks)

    in_fork(job, seconds=150)


def copies(folder):
    [(words, left)] = run(folder, read_the_dataset, rest, 180 * MIB)
    assert "growth is in the workers" in words and left > 0
    assert "`dataset.texts`" in words and "shmpool.share(dataset)" in words


def workers_leak(folder):
    [(words, left)] = run(folder, leak_small_tensors, rest, 180 * MIB)
    assert "growth is in the workers" in words and "leaks" in words and "share" not in words
    assert left > 50 * MIB


def trainer_leaks(folder):
    [(words, left)] = run(folder, rest, leak, 180 * MIB)
    assert "growth is in the trainer" in words and "num_workers" not in words and left > 50 * MIB


def one_step(folder):
    assert run(folder, load_a_table_once, rest, 300 * MIB) == []


def far_from_the_limit(folder):
    assert run(folder, leak, rest, 900 * MIB) == []


def level_near_the_limit(folder):
    assert run(folder, rest, rest, 80 * MIB) == []


def up_and_down(folder):
    assert run(folder, come_and_go, rest, 400 * MIB) == []


def diagnosis_off(folder):
    assert run(folder, leak, rest, 180 * MIB, diagnose="off") == []


def fast_leak(folder):
    def leak_fast(job, _):
        job.kept.append(b"x" * (4 * MIB))

    [(_, left)] = run(folder, leak_fast, rest, 720 * MIB)
    assert left > GIB // 10  # before the last tenth, by its course alone


def test_growth_is_warned_of_once_with_who_grew_and_the_cure(tmp_path):
    side_by_side(tmp_path, [workers_leak, trainer_leaks, one_step, level_near_the_limit])


@pytest.mark.long
def test_only_a_job_that_is_heading_for_its_limit_is_warned(tmp_path):
    side_by_side(tmp_path, [copies, fast_leak, far_from_the_limit, up_and_down, diagnosis_off])


class Texts(Made):
    def __init__(self):
        super().__init__(None, 40)
        self.texts = [f"{n:04000}" for n in range(16_000)]

    def __getitem__(self, index):
        time.sleep(0.04)
        return sum(len(each) for each in self.texts[index::4])


@pytest.mark.parametrize(
    ("method", "is_shared"),
    [("fork", False), ("fork", True), pytest.param("forkserver", False, marks=pytest.mark.long)],
)
def test_log_names_share_whatever_the_headroom(monkeypatch, method, is_shared):
    monkeypatch.setenv("SHMPOOL_LOG", "1")
    monkeypatch.setattr(log, "info", lambda text, *_: lines.append(text))
    lines, dataset = [], Texts()
    shmpool.enable()
    dataset = shmpool.share(dataset) if is_shared else dataset
    list(loader(dataset, None, num_workers=1, multiprocessing_context=method))
    assert sum("shmpool.share(dataset)" in line for line in lines) == (not is_shared)
