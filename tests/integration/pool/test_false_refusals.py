"""Memory that nobody needs goes back, and a job that fits is not refused."""

import multiprocessing
import os
import signal
import time

import numpy as np
import pytest

import shmpool
from carriers import FORK, holds, receive, running
from forked import Warnings, fork, in_fork, shared_bytes
from full_pools import HELD_BACK, indices, make_room_for, patient, stack_arrays
from shmpool._base import _core
from support import MIB, Numbered, check, check_epoch, items, pattern, stack, wait_until

pytestmark = [
    pytest.mark.usefixtures("no_pool_yet"),
    pytest.mark.filterwarnings("ignore:This DataLoader"),
    pytest.mark.timeout(120),
]


@pytest.mark.parametrize("how", [shmpool.trim, int], ids=["by trim", "by itself"])
def test_pool_of_a_finished_trial_shrinks_to_what_is_held(how):
    def trial(results, number):
        shmpool.enable(size="64MiB")
        *_, last = items(lambda index: pattern(number, 32 if index == 4 else 8 * MIB), 5)
        results.send(last)
        results.recv()

    def job():
        kept, before = [], shared_bytes()
        for number in range(3):
            mine, theirs = FORK.Pipe()
            with running(trial, theirs, number):
                kept.append(receive(mine))
                mine.send("done")
        how()
        if how is int:
            wait_until(lambda: shared_bytes() - before < 16 * MIB)
        assert shared_bytes() - before < 16 * MIB
        assert all(holds(each, number) for number, each in enumerate(kept))

    in_fork(job, seconds=60)


class Opaque:
    """Pinning does not look into it."""

    def __init__(self, samples):
        self.parts = stack(samples)


@pytest.mark.usefixtures("pinning")
@pytest.mark.parametrize("collate", [stack_arrays, Opaque])
def test_pinned_loader_whose_batches_stay_in_the_pool_waits_for_a_slow_worker(collate):
    make_room_for(5)
    slow = Numbered(48, MIB, lambda index: time.sleep(1.5 if index == 0 else 0))
    batches = patient(slow, num_workers=4, pin_memory=True, collate_fn=collate)
    assert indices(getattr(each, "parts", each) for each in batches) == list(range(48))


def test_batches_that_persistent_workers_inherit_do_not_count_as_the_loops():
    make_room_for(4)
    small = {"num_workers": 1, "persistent_workers": True}
    validations, seen = [patient(Numbered(2, 64), **small) for _ in range(3)], []
    for number, batch in enumerate(patient(Numbered(24, MIB))):
        if 2 <= number < 5:
            check_epoch(validations[number - 2], 2)
        seen += check(batch)
    assert seen == list(range(24))


def test_prefetching_goes_on_after_one_outsize_batch():
    make_room_for(8, MIB)
    made = FORK.Value("i")

    def make(index):
        made.value = index
        return pattern(index, 6 * MIB if index == 0 else MIB // 4)

    batches = iter(items(make, 40, prefetch_factor=6, timeout=0))
    assert all(holds(next(batches), index) for index in range(20))
    wait_until(lambda: made.value == 25)


def test_process_attaches_256_pools_of_a_large_host(machine):
    def job():
        machine.host(2 << 40, 1 << 40)
        headroom, sizes = machine.memory(), _core.Sizes(0, None)
        pools = [_core.Pool.create(headroom, sizes, True, None, 30) for _ in range(256)]
        assert len({pool.address() for pool in pools}) == 256

    in_fork(job)


@pytest.mark.parametrize("check_memory", ["on", "off"])
def test_loader_works_without_proc_meminfo(machine, monkeypatch, check_memory):
    (machine.root / "proc/meminfo").unlink()
    headroom = machine.memory(check=check_memory == "on")
    monkeypatch.setattr(shmpool._base.runtime.runtime, "headroom", lambda: headroom)
    shmpool.enable()
    with Warnings() as warnings:
        check_epoch(patient(Numbered(16, MIB)), 16)
    assert not warnings.containing(HELD_BACK)


def answer(end):
    end.send(int(end.recv().sum()))


@pytest.mark.long
@pytest.mark.parametrize("children", [0, 1030])
def test_child_with_no_tensors_starts_though_the_pool_has_no_slot_left(children):
    def job():
        shmpool.enable(size=0)
        mine, theirs = FORK.Pipe()
        pids, slots = [fork(signal.pause) for _ in range(children)], []
        with pytest.raises(shmpool.OutOfSharedMemoryError):
            while True:
                slots.append(shmpool._base.runtime.runtime.sharing_pool.reserve_slot())
        for context in (FORK, multiprocessing.get_context("spawn")):
            with running(answer, theirs, context=context):
                mine.send(np.ones(MIB))
                assert receive(mine) == MIB
        for pid in pids:
            os.kill(pid, signal.SIGKILL)

    in_fork(job, seconds=110)
