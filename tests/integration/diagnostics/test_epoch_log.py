"""SHMPOOL_LOG reports on each epoch, and its advice finds a bottleneck that was planted."""

import contextlib
import itertools
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import shmpool
from forked import FORK, Warnings, fork, in_fork
from shmpool._diagnostics.epochs import cores, epoch_log
from support import MIB, Numbered, call, check, check_epoch, items, loader, pattern, python, stack


@pytest.fixture
def reports(no_pool_yet, monkeypatch):
    """Every epoch is reported at once, on a machine with cores to spare."""
    lines = []
    monkeypatch.setenv("SHMPOOL_LOG", "1")
    monkeypatch.setattr(shmpool._base.log, "info", lambda text, _name=None: lines.append(text))
    monkeypatch.setattr(shmpool._base.log, "report_pool", lambda *_: None)
    monkeypatch.setattr(epoch_log, "SHORT_EPOCH", 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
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


# The samples, their number, the workers and the loop's step. A wait of under 0.1 s gets no advice,
# so each is planted to last many times as long, also on a fast machine.
BOTTLENECKS = {
    "try num_workers=": (lambda _: time.sleep(0.05), 48, 2, 0),
    "use fewer workers": (lambda _: None, 24, 8, 0.2),
    "worker 1 lags": (lag, 48, 3, 0),
    "in place of bytes": (lambda _: {"label": 3, "photo": bytes(16 * MIB)}, 400, 2, 0),
}


@pytest.mark.parametrize("words", BOTTLENECKS)
def test_advice_names_the_planted_bottleneck(reports, words, monkeypatch):
    monkeypatch.setattr(
        "shmpool._diagnostics.epochs.vitals._schedules", dict
    )  # other tests take cores
    make, count, workers, step = BOTTLENECKS[words]
    for _ in items(make, count, num_workers=workers, persistent_workers=True):
        time.sleep(step)
    assert words in reports[-1].splitlines()[-1]


class Counted:
    pickled = 0

    def __getstate__(self):
        Counted.pickled += 1
        return {"number": Counted.pickled, "text": "x" * MIB}


def test_log_pickles_no_sample_a_second_time(reports):
    assert [sample.number for sample in items(lambda _: Counted(), 3)] == [1, 2, 3]


def test_loader_that_keeps_up_with_no_worker_to_spare_gets_no_advice(reports):
    for _ in items(lambda _: time.sleep(0.01), 16, persistent_workers=True):
        time.sleep(0.06)
    assert len(reports) == 1 and "advice" not in reports[0]


class SlowSampler:
    def __init__(self, at_start, for_each):
        self.at_start, self.for_each = at_start, for_each

    def __iter__(self):
        time.sleep(self.at_start)
        return (time.sleep(self.for_each) or index for index in range(40))


class OpensItsFile(Numbered):
    is_open = False

    def __getitem__(self, index):
        time.sleep(0.002 if self.is_open else 0.8)
        self.is_open = True
        return super().__getitem__(index)


class OneShard(IterableDataset):
    def __iter__(self):
        for index in range(0 if get_worker_info().id else 40):
            yield time.sleep(0.02) or index


class ReadsWholeBatches(Numbered):
    def __getitems__(self, indices):
        time.sleep(0.2 if indices[0] % 32 == 16 else 0.03)  # one sample in 32 is slow
        return [self[index] for index in indices]


def slow_at(indices, seconds):
    return Numbered(200, visit=lambda index: time.sleep(seconds if index in indices else 0.001))


def collate_slowly(samples):
    time.sleep(0.15)
    return stack(samples)


JOBS = {
    "sampler_start": (Numbered(40), {"sampler": SlowSampler(0.8, 0)}, "make the sampler faster"),
    "sampler_steps": (Numbered(40), {"sampler": SlowSampler(0, 0.02)}, "make the sampler faster"),
    "first_samples": (OpensItsFile(40), {}, "set persistent_workers=True.*first sample"),
    "one_sample": (slow_at([77], 1), {}, r"look at .* sample 77, took 1\.\d+ s"),
    "the_very_first": (slow_at([0], 1), {}, r"look at .* sample 0, took 1\.\d+ s"),
    "one_in_61": (slow_at(range(9, 200, 61), 0.5), {}, r"look at .* sample (9|70|131|192),"),
    "getitems": (ReadsWholeBatches(200), {}, r"look at the slowest samples.* 0\.2\d s"),
    "collate": (Numbered(80), {"collate_fn": collate_slowly}, "make collate_fn faster"),
    "one_shard": (OneShard(), {}, "split .* 3 of 4 workers got no data"),
    "no_workers": (slow_at((), 0), {"num_workers": 0, "timeout": 0}, r"try num_workers=\d+"),
}


@pytest.mark.parametrize("job", JOBS)
def test_advice_names_where_a_real_loops_wait_came_from(reports, job):
    dataset, options, expected = JOBS[job]
    forking = {"num_workers": 4, "multiprocessing_context": None if job == "no_workers" else "fork"}
    words = advice_on(loader(dataset, 4, **forking | options))
    assert re.match(expected, words) and reports[-1].endswith(words), reports


def test_samples_that_wait_for_one_lock_get_twice_the_workers_and_a_way_to_tell(reports):
    def read_under_the_lock(_):
        with lock:
            time.sleep(0.06)  # far longer than a busy machine keeps a worker waiting for a core

    lock = FORK.Lock()
    words = advice_on(items(read_under_the_lock, 30, num_workers=2, persistent_workers=True))
    assert re.match(r"use more workers: try num_workers=4\..* If .* lock", words), words


def test_wait_for_the_first_batch_of_persistent_workers_is_named(reports):
    batches = items(lambda _: time.sleep(0.3), 4, num_workers=4, persistent_workers=True)
    for _ in range(2):
        for _ in batches:
            time.sleep(0.1)
    assert "each epoch's first batch" in reports[-1]


@pytest.mark.parametrize("workers", [0, 1])
def test_running_epoch_is_reported_at_growing_intervals(reports, monkeypatch, workers):
    monkeypatch.setattr(epoch_log, "FIRST_RUNNING_REPORT", 0.2)
    context = "fork" if workers else None
    endless = DataLoader(
        [0], sampler=itertools.repeat(0), num_workers=workers, multiprocessing_context=context
    )
    ages = []
    for _ in endless:
        if len(reports) > len(ages):
            ages.append(shmpool.epoch_report(endless).seconds)
        if len(reports) == 3:
            break
        time.sleep(0.005)
    assert ages[0] >= 0.2 and ages[1] >= 0.4 and ages[2] >= 0.8
    assert ["still running" in report for report in reports] == [True, True, True, False]


def run_short_epochs():
    batches = loader(Numbered(4), persistent_workers=True, multiprocessing_context="fork")
    epoch_log.SHORT_EPOCH = epoch_log.ENOUGH_SHORT_EPOCHS = 1000
    for _ in range(5):
        check_epoch(batches, 4)


def test_short_epochs_are_summed_up_between_the_pools_two_lines():
    _, err = call(run_short_epochs, env={"SHMPOOL": "1", "SHMPOOL_LOG": "1", "RANK": "3"})
    start, summary, end = re.split(r"\n(?! )", err.strip())
    assert start.startswith("shmpool (rank 3): version 0.3.0 reserved 8 MiB")
    assert summary.startswith("shmpool (rank 3): 5 short epochs of Numbered: 10 batches")
    assert re.fullmatch(r".*rank 3.* peak use was \S+ KiB; suggested SHMPOOL_SIZE=1MiB", end)


def run_without_workers():
    assert len(list(DataLoader(torch.arange(4)))) == 4


def test_log_says_when_the_pool_was_never_used():
    _, err = call(run_without_workers, env={"SHMPOOL": "1", "SHMPOOL_LOG": "1"})
    assert re.search(
        r"4 batches.*\n.*\nshmpool: the pool was never used: .*num_workers=0.*\n$", err
    )


def test_log_says_once_when_a_speed_up_is_off(reports, monkeypatch):
    remark = "Workers do not reuse torch's memory: its allocator has an unknown layout."
    monkeypatch.setattr(shmpool._base._core, "start_worker_memory", lambda *_: [remark])
    check_epoch(loader(Numbered(8), multiprocessing_context="fork"), 8)
    assert reports.count(remark) == 1


@pytest.mark.parametrize("first", ["iniconfig", pytest.param("os", marks=pytest.mark.long)])
def test_log_says_once_which_import_leaves_loaders_without_a_fork_server_of_their_own(first):
    code = (
        f"import {first}, torch; options = dict(multiprocessing_context='forkserver');"
        " list(torch.utils.data.DataLoader(range(2), num_workers=2, **options))"
    )
    _, err = python("-c", code, env={"SHMPOOL": "1", "SHMPOOL_LOG": "1"})
    found = re.findall(r"no fork server of their own.* (\w+) was imported before torch", err)
    assert found == ["iniconfig"] * (first == "iniconfig")


def advice_on(batches):
    for _ in batches:
        pass
    return shmpool.epoch_report(batches).advice or ""


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


@pytest.fixture
def two_cpus(no_pool_yet):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    return cpus


def test_slow_start_is_timed_and_persistent_workers_are_advised_with_their_catch(reports):
    options = {"worker_init_fn": lambda _: time.sleep(0.3)}
    words = advice_on(batches := items(int, 4, **options))
    assert shmpool.epoch_report(batches).start_seconds >= 0.3
    assert re.match(r"set persistent_workers=True. Starting .* took \d.*miss the changes", words)
    assert words in reports[-1] and re.search(r"starting took (0\.[3-9]|[1-9])", reports[-1])
    assert "persistent" not in advice_on(items(int, 4, persistent_workers=True, **options))


@pytest.mark.parametrize("on_threads", [False, True], ids=["on_its_own_thread", "on_threads"])
def test_workers_that_lose_their_cores_to_others_are_not_told_to_multiply(two_cpus, on_threads):
    def job():
        os.sched_setaffinity(0, two_cpus)
        for _ in range(6):
            fork(lambda: compute(3))
        shmpool.enable(size="4MiB")
        threads = ThreadPoolExecutor(1)
        work = lambda _: threads.submit(compute, 0.01).result() if on_threads else compute(0.01)  # noqa: E731
        words = advice_on(batches := items(work, 30))
        wait = shmpool.epoch_report(batches).core_wait_seconds
        print(words, wait > 0.1 and f"waited {wait:.1f} s for a core" in words)
        os.killpg(0, signal.SIGKILL)

    out = in_fork(job, status=-signal.SIGKILL)
    assert re.fullmatch(r"give the job cores of its own.*other processes.* True\n", out)


@pytest.mark.parametrize("version", [1, 2])
def test_cpu_quota_is_named(version, machine, reports, monkeypatch):
    def be_throttled(index):
        time.sleep(0.03)
        count = f"time {index * 2 * 10**7}" if version == 1 else f"usec {index * 20_000}"
        machine.write(f"{group}/cpu.stat", f"nr_throttled {index}\nthrottled_{count}")

    monkeypatch.setattr(cores, "ROOT", str(machine.root))
    group = f"sys/fs/cgroup/{'cpu/' * (version == 1)}pod"
    machine.join(version, "/pod/job")
    if version == 1:
        machine.write("proc/self/cgroup", "5:cpu,cpuacct:/pod/job\n0::/")
        for name, value in {"quota": 50_000, "period": 100_000}.items():
            machine.write(f"{group}/cpu.cfs_{name}_us", value)
            machine.write(f"{group}/job/cpu.cfs_{name}_us", -1 if name == "quota" else value)
    else:
        machine.write(f"{group}/cpu.max", "50000 100000")
        machine.write(f"{group}/job/cpu.max", "max 100000")
    words = advice_on(items(be_throttled, 30))
    assert re.match(r"raise the CPU quota.* waited \S+ s for a core, .* of 0.5 cores", words)


def multiply_matrices(cpus):
    def multiply(_):
        return float((matrix @ matrix)[0, 0])

    os.sched_setaffinity(0, cpus)
    matrix = np.ones((300, 300))
    began = time.monotonic()
    until_enough = itertools.takewhile(
        lambda i: i < 30 or time.monotonic() < began + 1, range(9999)
    )
    print(advice_on(items(multiply, 10**4, num_workers=2, sampler=until_enough)))


@pytest.mark.parametrize("threads", ["2", pytest.param("1", marks=pytest.mark.long)])
def test_blas_threads_are_counted_and_their_variable_is_named(two_cpus, threads):
    if "openblas" not in str(np.__config__.CONFIG["Build Dependencies"]["blas"]["name"]):
        pytest.skip("this NumPy does not say that it uses OpenBLAS")
    out, _ = call(
        multiply_matrices, two_cpus, env={"SHMPOOL": "1", "OPENBLAS_NUM_THREADS": threads}
    )
    words = r"runs 2 threads in each of 2 .*Set .*OPENBLAS_NUM_THREADS=1"
    assert bool(re.search(words, out)) == (threads == "2"), out


def load_under_openmps_binding():
    torch.ones(1 << 22).sum()
    if len(os.sched_getaffinity(0)) <= 2 < os.cpu_count() or len(os.sched_getaffinity(0)) == 1:
        print(advice_on(items(lambda _: compute(0.02), 30, num_workers=3)))


def test_workers_that_openmp_has_bound_to_one_core_are_told_why(two_cpus):
    env = {"SHMPOOL": "1", "OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "2"}
    if not (out := call(load_under_openmps_binding, env=env)[0]):
        pytest.skip("this OpenMP does not bind the first thread")
    assert re.search(r"affinity allows only CPU \d.* for a core.* is OMP_PROC_BIND=true", out)


def load_large_batches(max_size):
    """Prints the log's suggestion and whether any worker was held back."""
    shmpool.enable(max_size=max_size)
    batches = loader(Numbered(48, 3 * MIB), multiprocessing_context="fork")
    with Warnings() as warnings, contextlib.suppress(shmpool.OutOfSharedMemoryError):
        for batch in batches:
            assert check(batch)
            time.sleep(0.01)
    report = shmpool.epoch_report(batches)
    print("full speed:", report.batches == 24 and not report.held_back_seconds, warnings.messages)


@pytest.mark.parametrize("max_size", ["4MiB", "20MiB"], ids=["refused", "held_back"])
def test_suggested_size_is_one_at_which_no_worker_waits(no_pool_yet, monkeypatch, max_size):
    monkeypatch.setenv("SHMPOOL_LOG", "1")
    monkeypatch.setattr(shmpool._base.log.logger, "handlers", [])
    out = in_fork(load_large_batches, max_size)
    size = re.search(r"suggested SHMPOOL_SIZE=(\d+)MiB SHMPOOL_MAX_SIZE=\1MiB", out)[1]
    assert "full speed: False" in out and 48 <= int(size) <= 60
    again = in_fork(load_large_batches, f"{size}MiB")
    assert "full speed: True []" in again and "SHMPOOL_MAX_SIZE" not in again
