"""Forked workers give back the pages that reference counts copy, and never change a byte."""

import json
from pathlib import Path

import pytest

import shmpool
import swept_jobs
from support import HELPERS, MIB, python, run
from swept_jobs import SIZE, WORKERS

# The job loads the package that this process has, which for a mutant is a copy. An editable install
# finds the package by an import hook, which would win over that.
JOB = f"""
import sys
sys.meta_path[:] = [hook for hook in sys.meta_path if "shmpool" not in type(hook).__module__]
sys.path[:0] = {[str(Path(shmpool.__file__).parents[1]), str(HELPERS)]!r}
import swept_jobs
getattr(swept_jobs, sys.argv[1])(*sys.argv[2:])
"""

long = pytest.mark.long
sees_threads = pytest.mark.skipif(
    not Path("/proc/self/syscall").exists(),
    reason="the kernel does not say what a thread waits for",
)
pytestmark = pytest.mark.skipif(not Path("/proc/self/pagemap").exists(), reason="needs pagemap")


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    library = tmp_path_factory.mktemp("probe") / "probe.so"
    source = HELPERS / "programs/sweep_probe.c"
    run("cc", "-O2", "-shared", "-fPIC", "-pthread", source, "-o", library, "-ldl")
    return library


@pytest.fixture
def job(probe, tmp_path):
    """Returns the checksums of a job's batches, and its workers' reports."""

    def start(name, how=swept_jobs.run, **env):
        env = {"SHMPOOL": "1", "LD_PRELOAD": str(probe), **env}
        results = json.loads(python("-c", JOB, how.__name__, name, tmp_path, env=env)[0])
        reports = [each for each in results if isinstance(each, dict)]
        assert reports and not any(each.get("changed_by_sweeps") for each in reports)
        return [each for each in results if isinstance(each, int)], reports

    return start


def all_swept(reports):
    return all(each["given_back"] > SIZE / 4 for each in reports)


def test_workers_that_change_records_send_what_they_send_on_stock_and_keep_one_copy(job):
    expected, on_stock = job("Changes", SHMPOOL="0")
    batches, reports = job("Changes")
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
def test_sweeps_go_on_and_change_nothing_in_a_worker_that(job, name):
    _, reports = job(name, OPENBLAS_NUM_THREADS="2")
    assert all_swept(reports)


@long
def test_persistent_workers_go_on_sweeping_in_later_epochs(job):
    _, reports = job("Changes", swept_jobs.run_persistent)
    first, second = (sum(each["given_back"] for each in reports[at : at + 3]) for at in (0, 3))
    assert second > first + WORKERS * SIZE / 2


def test_write_by_a_native_signal_handler_is_not_lost(job):
    _, reports = job("signal")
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
def test_worker_that_cannot_sweep_says_why_and_takes_no_memory_for_it(job, name, reason):
    for report in job(name)[1]:
        assert (report["given_back"], report["shared"]) == (0, 0)
        assert reason in report["obstacle"]


@long
def test_another_allocator_is_named(job):
    assert all(
        "PYTHONMALLOC" in each["obstacle"] for each in job("Reads", PYTHONMALLOC="malloc")[1]
    )


@long
def test_file_that_takes_the_shared_copys_descriptor_is_left_alone(job):
    assert all(
        "closed the descriptor" in each["obstacle"] for each in job("ReusesTheDescriptor")[1]
    )


@long
def test_little_is_shared_where_every_page_that_is_read_stays_changed(job):
    assert all(each["shared"] <= 20 * MIB for each in job("ChangesAll")[1])


@long
def test_one_worker_has_nobody_to_share_with(job):
    [report] = job("Reads", swept_jobs.run_alone)[1]
    assert (report["sweeps"], report["shared"], report["obstacle"]) == (0, 0, None)


def test_worker_that_is_killed_while_it_writes_the_shared_copy_harms_no_other(job):
    assert all_swept(job("Dies", swept_jobs.run_with_a_death)[1])
