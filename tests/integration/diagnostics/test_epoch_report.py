"""`epoch_report` gives an epoch's figures as data, with the log off."""

import contextlib
import dataclasses
import gc
import json
import pickle
import time
import weakref

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import shmpool
from failures import PINNED_OR_NOT, patient
from support import MIB, Made, Numbered, check, check_epoch, loader, stack

pytestmark = pytest.mark.usefixtures("pool")


def slowly_stacked(samples):
    time.sleep(0.01)
    return stack(samples)


@PINNED_OR_NOT
@pytest.mark.parametrize("is_persistent", [False, True], ids=["new_workers", "persistent"])
def test_report_covers_the_running_epoch_or_else_the_last(pin, is_persistent):
    dataset = Numbered(8, MIB, lambda _: time.sleep(0.02))
    options = {"pin_memory": pin, "persistent_workers": is_persistent}
    batches = patient(dataset, 2, collate_fn=slowly_stacked, **options)
    assert shmpool.epoch_report(batches) is None
    assert check(next(iter(batches))) == [0, 1] and shmpool.epoch_report(batches).batches == 1
    for _ in range(2):
        began = time.monotonic()
        for count, batch in enumerate(batches, 1):
            assert check(batch) and shmpool.epoch_report(batches).batches == count
            time.sleep(0.03)
        report = shmpool.epoch_report(batches)
        assert (report.batches, report.workers) == (4, 2)
        assert 0 < report.start_seconds < report.seconds < time.monotonic() - began
        assert 0 < report.waited_seconds <= report.seconds - 0.12
        assert report.dataset_seconds >= 0.16 and report.collate_seconds >= 0.04
        assert report.dataset_seconds + report.collate_seconds < 2 * report.seconds
        assert (report.uncopied_bytes + report.copied_bytes) // MIB == 8
        assert report.private_bytes > 0 and report.user_cpu_seconds + report.system_cpu_seconds > 0
    assert shmpool.epoch_report(batches) == report


def test_report_is_flat_and_frozen():
    check_epoch(batches := patient(Numbered(4)), 4)
    report = shmpool.epoch_report(batches)
    fields = dataclasses.asdict(report)
    assert isinstance(report, shmpool.EpochReport) and json.loads(json.dumps(fields)) == fields
    assert list(fields)[16:] == [
        "advice",
        "sampler_seconds",
        "first_batch_seconds",
        "slowest_sample_seconds",
        "slowest_sample",
    ]
    assert pickle.loads(pickle.dumps(report)) == report
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.batches = 0


def test_loader_without_workers_has_a_report_and_one_with_the_pool_off_has_none():
    options = {"num_workers": 0, "multiprocessing_context": None}
    check_epoch(batches := patient(Numbered(4, visit=lambda _: time.sleep(0.01)), **options), 4)
    report = shmpool.epoch_report(batches)
    assert (report.batches, report.workers) == (4, 0) and report.waited_seconds >= 0.04
    shmpool.disable()
    check_epoch(other := patient(Numbered(4)), 4)
    assert shmpool.epoch_report(other) is None


def test_report_keeps_neither_the_loader_nor_a_descriptor():
    check_epoch(patient(Numbered(4)), 4)
    gc.collect()
    before, loaders = psutil.Process().num_fds(), [patient(Numbered(4)) for _ in range(5)]
    for batches in loaders:
        check_epoch(batches, 4)
    gc.collect()
    assert psutil.Process().num_fds() <= before + 4  # a feeder thread may not have ended yet
    gone, key = weakref.ref(loaders[0]), id(loaders[0])
    del loaders, batches
    assert gone() is None and key not in shmpool._diagnostics.epochs.account._latest


def report_on(dataset, batch_size, **options):
    batches = loader(dataset, batch_size, multiprocessing_context="fork", **options)
    for _ in batches:
        pass
    return shmpool.epoch_report(batches)


class Key:
    """An index whose text would take the program's code."""

    def __repr__(self):
        raise AssertionError


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize(
    ("index", "shown"),
    [
        (7, 7),
        (np.int64(7), 7),
        (torch.tensor(7), 7),
        ("cat.jpg", "cat.jpg"),
        ((7, 224), "(7, 224)"),
        (Key(), None),
    ],
    ids=["int", "numpy", "tensor", "text", "tuple", "object"],
)
def test_slowest_sample_is_named_by_a_plain_index(index, shown, batch_size):
    def read(index):
        time.sleep(0 if type(index) is int and index == 0 else 0.2)
        return 0

    report = report_on(Made(read, 1), batch_size, sampler=[0] * 9 + [index] + [0] * 6)
    assert report.slowest_sample == shown and type(report.slowest_sample) is type(shown)
    assert 0.19 <= report.slowest_sample_seconds <= report.dataset_seconds


def test_slow_sample_is_found_among_very_fast_ones():
    report = report_on(Made(lambda index: index == 9876 and bool(time.sleep(0.3)), 20_000), 1000)
    assert report.slowest_sample == 9876 and report.slowest_sample_seconds > 0.28


class Stream(IterableDataset):
    def __iter__(self):
        return (time.sleep(0.05) or index for index in range(8))


def test_samples_of_a_stream_are_timed_singly_and_have_no_index():
    report = report_on(Stream(), 8, num_workers=1)
    assert report.slowest_sample is None
    assert 0.05 <= report.slowest_sample_seconds <= report.dataset_seconds - 0.35


def test_slow_sample_of_a_failed_batch_is_not_taken_for_one_of_the_next():
    def read(index):
        time.sleep({1: 0.4, 6: 0.2}.get(index, 0))
        return 1 // (index - 2)

    batches = loader(Made(read, 8), 4, num_workers=1, multiprocessing_context="fork")
    running = iter(batches)
    with contextlib.suppress(ZeroDivisionError):
        next(running)
    assert len(next(running)) == 4 and shmpool.epoch_report(batches).slowest_sample == 6


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_sampler_is_timed_and_called_as_on_stock(workers, batch_size):
    class Sampler:
        def __iter__(self):
            calls.append(("iter", torch.rand(1).item()))
            time.sleep(0.05)
            return (calls.append(torch.rand(1).item()) or time.sleep(0.01) or i for i in range(8))

    def run():
        torch.manual_seed(0)
        for batch in batches:
            calls.append(("batch", str(batch), torch.rand(1).item()))
        return calls

    batches = DataLoader(range(8), batch_size, sampler=Sampler(), num_workers=workers)
    calls = []
    ours, report = run(), shmpool.epoch_report(batches)
    assert 0.13 <= report.sampler_seconds <= report.waited_seconds
    assert 0.06 <= report.first_batch_seconds <= report.waited_seconds
    shmpool.disable()
    calls = []
    assert run() == ours
