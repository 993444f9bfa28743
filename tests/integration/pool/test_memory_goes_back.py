"""The pool returns what it no longer needs, and keeps what it does."""

import time

import pytest
import torch

import shmpool
from forked import shared_bytes
from machines import GIB
from support import MIB, Numbered, check, check_epoch, items, loader, pattern

pytestmark = pytest.mark.usefixtures("no_pool_yet")


@pytest.fixture
def idle_seconds(request, monkeypatch):
    """How long memory must go unneeded. Thirty seconds is the product's own setting."""
    if request.param != 30:
        monkeypatch.setattr("shmpool._base.pools.IDLE_SECONDS", request.param)
    return request.param


def spike():
    """Need 64 MiB at once, and return one of its batches."""
    kept = list(loader(Numbered(64, MIB), multiprocessing_context="fork"))
    assert shmpool.stats().reserved_bytes >= 64 * MIB
    return kept[20]


def train_until(condition, seconds):
    deadline = time.monotonic() + seconds
    for batch in loader(Numbered(10**6), multiprocessing_context="fork"):
        assert check(batch) and time.monotonic() < deadline
        if condition():
            return
        time.sleep(0.02)


@pytest.mark.parametrize(
    "idle_seconds", [0.5, pytest.param(30, marks=pytest.mark.long)], indirect=True
)
def test_memory_above_size_goes_back_by_itself_while_the_job_runs(idle_seconds):
    before = shared_bytes()
    shmpool.enable(size="8MiB")
    survivor = spike()
    train_until(lambda: shared_bytes() < before + 16 * MIB, 2 * idle_seconds + 10)
    assert 8 * MIB <= shmpool.stats().reserved_bytes <= 12 * MIB and check(survivor) == [40, 41]
    assert check(spike()) == check(survivor)


@pytest.mark.parametrize("idle_seconds", [0.5], indirect=True)
def test_memory_goes_back_while_the_trainer_asks_for_no_batch(idle_seconds):
    before = shared_bytes()
    shmpool.enable(size="8MiB")
    batches = loader(Numbered(64, MIB), persistent_workers=True, multiprocessing_context="fork")
    check_epoch(list(batches), 64)
    deadline = time.monotonic() + 20
    while shared_bytes() > before + 16 * MIB:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    check_epoch(batches, 64)


@pytest.mark.parametrize("short", ["cgroup", "machine"])
def test_memory_goes_back_without_the_idle_wait_when_it_is_short(short, machine):
    machine.join(2)
    machine.group(8 * GIB, charged=GIB)
    before = shared_bytes()
    shmpool.enable(size="8MiB")
    survivor = spike()
    if short == "cgroup":
        machine.group(8 * GIB, charged=8 * GIB - 64 * MIB)
    else:
        machine.host(64 * GIB, 64 * MIB)
    train_until(lambda: shared_bytes() < before + 16 * MIB, 15)
    assert 8 * MIB <= shmpool.stats().reserved_bytes <= 12 * MIB and check(survivor) == [40, 41]


@pytest.mark.parametrize(
    "idle_seconds", [1, pytest.param(30, marks=pytest.mark.long)], indirect=True
)
def test_alternating_training_and_validation_keeps_what_training_needs(idle_seconds):
    shmpool.enable(size="2MiB")
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    training, validation = loader(Numbered(16, MIB), **options), loader(Numbered(20), **options)
    reserved, end = [], time.monotonic() + 2.5 * idle_seconds
    while time.monotonic() < end or not reserved:
        trained = time.monotonic()
        check_epoch(list(training), 16)
        for batch in validation:
            assert check(batch)
            time.sleep(idle_seconds / 30)
            now = shmpool.stats().reserved_bytes
            # On a busy machine a round may outlast the wait, and then the memory may go.
            if time.monotonic() - trained < 0.9 * idle_seconds:
                reserved.append(now)
    assert min(reserved) >= 16 * MIB


def keep_only_labels(count=100, size=MIB):
    """Each label is allocated between large blocks that are all live at once."""
    batches = list(
        items(lambda index: (pattern(index, size + 4096 * index), pattern(index, 256)), count)
    )
    return [label for _, label in batches]


def intact(labels):
    return all(torch.equal(label, pattern(index, 256)) for index, label in enumerate(labels))


def test_kept_labels_do_not_pin_their_surroundings():
    before = shared_bytes()
    shmpool.enable(size=0)
    labels = keep_only_labels()
    shmpool.trim()
    assert shmpool.stats().reserved_bytes <= 4 * MIB and shared_bytes() - before <= 8 * MIB
    check_epoch(loader(Numbered(16, MIB)), 16)
    assert intact(labels)


@pytest.mark.parametrize("trim", [shmpool.trim, int], ids=["trimmed", "untrimmed"])
def test_kept_labels_do_not_keep_a_large_batch_from_fitting(trim):
    shmpool.enable(size=0, max_size="64MiB")
    labels = keep_only_labels(40)
    trim()
    [batch] = items(lambda _: pattern(7, 56 * MIB))
    assert torch.equal(batch, pattern(7, 56 * MIB)) and intact(labels)
    assert shmpool.stats().reserved_bytes <= 64 * MIB
