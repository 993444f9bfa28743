"""`epoch_report` gives an epoch's figures as data, with the log off."""

import dataclasses
import gc
import json
import pickle
import time
import weakref

import psutil
import pytest

import shmpool
from failures import PINNED_OR_NOT, patient
from support import MIB, Numbered, check, check_epoch, stack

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
    assert list(fields)[-1] == "advice" and pickle.loads(pickle.dumps(report)) == report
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
