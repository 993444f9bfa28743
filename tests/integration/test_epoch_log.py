"""SHMPOOL_LOG reports on each epoch, and its advice finds a bottleneck that was planted."""

import re
import time

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import shmpool
from shmpool._diagnostics import advice, epochs
from shmpool._diagnostics.figures import EpochReport, Figures
from shmpool._diagnostics.vitals import Vitals
from support import MIB, Numbered, call, check_epoch, items, loader, pattern, stack


@pytest.fixture
def reports(no_pool_yet, monkeypatch):
    """Every epoch is reported at once, on a machine with cores to spare."""
    lines = []
    monkeypatch.setenv("SHMPOOL_LOG", "1")
    monkeypatch.setattr(shmpool._log, "info", lambda text, _name=None: lines.append(text))
    monkeypatch.setattr(shmpool._log, "report_pool", lambda *_: None)
    monkeypatch.setattr(epochs, "_SHORT_EPOCH", 0)
    monkeypatch.setattr(advice.os, "sched_getaffinity", lambda _: range(16))
    shmpool.enable()
    return lines


def test_report_counts_the_batches_and_how_their_bytes_went(reports):
    kept = pattern(0, 2 * MIB)

    def collate(samples):
        return stack(samples)[0], kept, bytes(MIB // 2)

    batches = loader(Numbered(16, 2 * MIB), collate_fn=collate, multiprocessing_context="fork")
    assert len(list(batches)) == 8
    [report] = reports
    assert re.match(r"an epoch of Numbered: 8 batches in \S+ s, \S+ a second; .* \d+% of", report)
    assert re.search(r"2 worker\(s\): dataset .* user, .* system; private memory [1-9]", report)
    assert "sent 32 MiB uncopied, 16 MiB copied, 4 MiB pickled" in report


def test_each_epoch_of_persistent_workers_is_reported_also_when_left_early(reports):
    batches = loader(Numbered(12), persistent_workers=True, multiprocessing_context="fork")
    check_epoch(batches, 12)
    next(iter(batches))
    check_epoch(batches, 12)
    assert [re.search(r"(\d+) batches", report)[1] for report in reports] == ["6", "1", "6"]


def lag(_):
    time.sleep(0.1 if get_worker_info().id == 1 else 0.001)


BOTTLENECKS = {
    "use more workers": (lambda _: time.sleep(0.05), 2, 0),
    "use fewer workers": (lambda _: None, 8, 0.1),
    "worker 1 lags": (lag, 3, 0),
    "in place of bytes": (lambda _: {"label": 3, "photo": bytes(16 * MIB)}, 2, 0),
}


@pytest.mark.parametrize("words", BOTTLENECKS)
def test_advice_names_the_planted_bottleneck(reports, words):
    make, workers, step = BOTTLENECKS[words]
    for _ in items(make, 24, num_workers=workers):
        time.sleep(step)
    assert words in reports[-1].splitlines()[-1]


def test_loader_that_keeps_up_with_no_worker_to_spare_gets_no_advice(reports):
    for _ in items(lambda _: time.sleep(0.01), 16):
        time.sleep(0.06)
    assert len(reports) == 1 and "advice" not in reports[0]


def test_more_workers_are_not_advised_when_the_cores_are_busy(monkeypatch):
    monkeypatch.setattr(advice.os, "sched_getaffinity", lambda _: range(2))

    def advice_for(workers):
        totals = EpochReport(100, 10, 9, dataset_seconds=20, user_cpu_seconds=19, workers=workers)
        return advice.for_epoch(Figures("x", totals, vitals=[Vitals()]))

    assert advice_for(2) is None and "16 of them take turns on 2" in advice_for(16)


def run_short_epochs():
    batches = loader(Numbered(4), persistent_workers=True, multiprocessing_context="fork")
    epochs._SHORT_EPOCH = epochs._ENOUGH_SHORT_EPOCHS = 1000
    for _ in range(5):
        check_epoch(batches, 4)


def test_short_epochs_are_summed_up_between_the_pools_two_lines():
    _, err = call(run_short_epochs, env={"SHMPOOL": "1", "SHMPOOL_LOG": "1", "RANK": "3"})
    start, summary, end = re.split(r"\n(?! )", err.strip())
    assert start.startswith("shmpool (rank 3): reserved 64 MiB")
    assert summary.startswith("shmpool (rank 3): 5 short epochs of Numbered: 10 batches")
    assert re.fullmatch(r".*rank 3.* peak use was \S+ KiB; suggested SHMPOOL_SIZE=1MiB", end)


def run_without_workers():
    assert len(list(DataLoader(torch.arange(4)))) == 4


def test_log_says_when_the_pool_was_never_used():
    _, err = call(run_without_workers, env={"SHMPOOL": "1", "SHMPOOL_LOG": "1"})
    assert re.fullmatch(r"shmpool: the pool was never used: .*num_workers=0.*\n", err)


def test_log_says_once_when_a_speed_up_is_off(reports, monkeypatch):
    remark = "Workers do not reuse torch's memory: its allocator has an unknown layout."
    monkeypatch.setattr(shmpool._core, "start_worker_memory", lambda *_: [remark])
    check_epoch(loader(Numbered(8), multiprocessing_context="fork"), 8)
    assert reports.count(remark) == 1
