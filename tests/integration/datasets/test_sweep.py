"""Forked workers give back the pages that reference counts copy, and never change a byte."""

import re
from pathlib import Path

import pytest

import swept_jobs
from support import MIB
from swept_jobs import SIZE, WORKERS

long = pytest.mark.long
sees_threads = pytest.mark.skipif(
    not Path("/proc/self/syscall").exists(),
    reason="the kernel does not say what a thread waits for",
)


def all_swept(reports):
    return all(each["given_back"] > SIZE / 4 for each in reports)


def test_workers_that_change_records_send_what_they_send_on_stock_and_keep_one_copy(swept_job):
    expected, on_stock = swept_job("Changes", SHMPOOL="0")
    batches, reports = swept_job("Changes")
    assert batches == expected
    assert all(each["sweeps"] > 3 and each["obstacle"] is None for each in reports)
    assert all(each["checked_bytes"] > SIZE for each in reports)
    assert sum(each["grown"] for each in on_stock) > 0.85 * WORKERS * SIZE
    assert sum(each["grown"] for each in reports) < 0.5 * WORKERS * SIZE
    assert all(SIZE / 2 < each["shared"] < 1.25 * SIZE for each in reports)


@pytest.mark.parametrize(
    "name",
    [
        "Forks",
        "Frees",
        pytest.param("HasIdleThreads", marks=sees_threads),
        *(pytest.param(name, marks=long) for name in ("Nests", "TakesSignals", "Protects")),
    ],
)
def test_sweeps_go_on_and_change_nothing_in_a_worker_that(swept_job, name):
    _, reports = swept_job(name, OPENBLAS_NUM_THREADS="2")
    assert all_swept(reports)


@long
def test_persistent_workers_go_on_sweeping_in_later_epochs(swept_job):
    _, reports = swept_job("Changes", swept_jobs.run_persistent)
    first, second = (sum(each["given_back"] for each in reports[at : at + 3]) for at in (0, 3))
    assert second > first + WORKERS * SIZE / 2


def test_write_by_a_native_signal_handler_is_not_lost(swept_job):
    _, reports = swept_job("signal")
    assert all_swept(reports) and all(each["writes"] > 0 for each in reports)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("pipe", "another thread"),
        pytest.param("ReadsOnAThread", "another thread", marks=long),
        pytest.param("timed_wait", "another thread", marks=long),
        pytest.param("shared_wait", "another thread", marks=long),
        pytest.param("spin", "another thread", marks=long),
        pytest.param("signal_on_thread", "handles signal 10", marks=[long, sees_threads]),
        pytest.param("Locks", "locked or pinned", marks=long),
        pytest.param("HasARing", "AIO", marks=long),
        ("HasNoRoom", "no room"),
    ],
)
def test_worker_that_cannot_sweep_says_why_and_takes_no_memory_for_it(swept_job, name, reason):
    for report in swept_job(name)[1]:
        assert (report["given_back"], report["shared"]) == (0, 0)
        assert reason in report["obstacle"]


@long
def test_another_allocator_is_named(swept_job):
    assert all(
        "PYTHONMALLOC" in each["obstacle"] for each in swept_job("Reads", PYTHONMALLOC="malloc")[1]
    )


@long
def test_file_that_takes_the_shared_copys_descriptor_is_left_alone(swept_job):
    assert all(
        "closed the descriptor" in each["obstacle"] for each in swept_job("ReusesTheDescriptor")[1]
    )


@long
def test_little_is_shared_where_every_page_that_is_read_stays_changed(swept_job):
    assert all(each["shared"] <= 20 * MIB for each in swept_job("ChangesAll")[1])


@long
def test_one_worker_has_nobody_to_share_with(swept_job):
    [report] = swept_job("Reads", swept_jobs.run_alone)[1]
    assert (report["sweeps"], report["shared"], report["obstacle"]) == (0, 0, None)


def test_worker_that_is_killed_while_it_writes_the_shared_copy_harms_no_other(swept_job):
    assert all_swept(swept_job("Dies", swept_jobs.run_with_a_death)[1])


def test_workers_with_memory_to_spare_sweep_within_their_budget_and_report_it(swept_job):
    *workers, epoch = swept_job("HasRoom", swept_jobs.run_with_a_report)[1]
    assert all(each["given_back"] > SIZE for each in workers)
    assert epoch["given_back_bytes"] > WORKERS * SIZE
    shared = re.search(r"share a copy of the dataset, of (\d+)", epoch["usage"])
    assert SIZE / 2 < int(shared[1]) * MIB < 1.25 * SIZE


def test_worker_that_has_copied_everything_gives_it_back_once_memory_is_short(swept_job):
    assert all(each["given_back"] > 0.8 * SIZE for each in swept_job("RunsShortLate")[1])
