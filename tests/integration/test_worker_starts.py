"""How workers begin and end: the fork server, a fork's collector, kills, and leaving a loop."""

import gc
import json
import os
import random
import signal
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
from forked import FORK, fork, has_ended, in_fork, succeeded
from test_dataset_sharing import Holding, copies, workers
from test_job_endings import ignore_sigterm, sleep_after_the_first
from torch.utils.data import _utils

import shmpool
from support import (
    FEW_CORES,
    MIB,
    START_METHODS,
    TESTS,
    Numbered,
    call,
    check,
    items,
    loader,
    python,
)

LONG = pytest.mark.long

pytestmark = [pytest.mark.usefixtures("pool"), pytest.mark.filterwarnings(FEW_CORES)]


def served(*steps, folder=""):
    path = os.pathsep.join(map(str, [TESTS, TESTS / "integration/programs", folder]))
    out, err = python("-m", "served", *steps, env={"SHMPOOL": "1", "PYTHONPATH": path})
    assert err == ""
    return json.loads(out)


@pytest.mark.parametrize("steps", [["early"], pytest.param([], marks=LONG)], ids=str)
def test_fork_server_has_torch_and_the_users_modules_and_no_random_state_to_hand_on(steps):
    in_workers, (first, second) = served(*steps)
    for seen in in_workers:
        assert seen["found"] == ["colorsys", "torch"] and seen["variables"] == []
        assert seen["server's threads"] == 1 and "memfd" not in str(seen["server's files"])
    assert len({*first["draws"], *second["draws"]}) == 4


@LONG
def test_seed_that_the_users_preloading_sets_is_kept(tmp_path):
    seeding = "import numpy, torch; torch.manual_seed(1); numpy.random.seed(1)"
    (tmp_path / "seeding.py").write_text(seeding)
    _, (first, second) = served("seeding", folder=tmp_path)
    assert first["draws"] == second["draws"]


def draw_in_two_forks():
    drawn = FORK.SimpleQueue()
    for _ in range(2):
        assert succeeded(fork(lambda: drawn.put(np.random.rand())))
    return {drawn.get(), drawn.get()}


def fork_after_a_loader():
    shmpool.enable(size="4MiB")
    list(items(int))
    assert len(draw_in_two_forks()) == 2
    np.random.seed(0)
    assert draw_in_two_forks() == {np.random.rand()}


@pytest.mark.skipif(np.__version__ < "2", reason="it imports numpy.random with numpy")
def test_plain_forks_draw_their_own_numbers_until_the_trainer_seeds_numpy():
    call(fork_after_a_loader)


class Cycle:
    def __init__(self, on_end=int):
        self.me, self.on_end = self, on_end

    def __del__(self):
        self.on_end()


@pytest.mark.parametrize("eager", [False, True])
def test_forked_worker_collects_its_own_cycles_and_not_the_trainers(eager):
    def job():
        trainer, ended_in = os.getpid(), FORK.RawValue("i")

        def note():
            if os.getpid() != trainer:
                ended_in.value = os.getpid()

        def collect(_):
            own = weakref.ref(Cycle())
            gc.collect()
            return own() is None and gc.isenabled()

        if eager:  # garbage at the very moment of the fork, and a collection at every allocation
            os.register_at_fork(before=lambda: Cycle(note))
            gc.set_threshold(1)
        else:
            gc.set_threshold(10**6)
            Cycle(note)
        assert list(items(collect)) == [True] and ended_in.value == 0
        assert gc.isenabled()

    in_fork(job)


def test_collection_in_a_forked_worker_copies_none_of_the_trainers_pages():
    def growth(_):
        before = psutil.Process().memory_full_info().uss
        gc.collect()
        return psutil.Process().memory_full_info().uss - before

    def job():
        lists = [[] for _ in range(400_000)]
        assert next(iter(items(growth))) < 4 * MIB and lists

    in_fork(job)


@pytest.mark.parametrize("is_on", [False, True])
def test_collector_stays_as_it_was_while_threads_fork_workers_and_other_children(is_on):
    def load():
        for _ in range(3):
            found.extend(items(lambda _: gc.isenabled()))

    def job():
        gc.enable() if is_on else gc.disable()
        threads = [threading.Thread(target=load) for _ in range(2)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            found.append(not succeeded(fork(lambda: os._exit(gc.isenabled()))))
        assert {*found, gc.isenabled()} == {is_on} and len(found) > 6

    found = []
    in_fork(job)


@pytest.mark.parametrize("init", [None, ignore_sigterm])
@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(each, marks=LONG) for each in START_METHODS[1:])]
)
def test_leaving_a_loop_waits_once_for_all_busy_workers(method, init, monkeypatch):
    options = {"multiprocessing_context": method, "worker_init_fn": init, "num_workers": 4}
    dataset = Numbered(99, visit=sleep_after_the_first)
    batches = iter(loader(dataset, 1, sampler=[0] * 4 + [1] * 8, **options))
    assert [check(next(batches)) for _ in range(4)] == [[0]] * 4
    processes, waits = list(batches._workers), []
    kind, join = type(processes[0]), type(processes[0]).join
    monkeypatch.setattr(_utils, "MP_STATUS_CHECK_INTERVAL", 0.3)
    monkeypatch.setattr(
        kind, "join", lambda self, seconds: waits.append(seconds) or join(self, seconds)
    )
    time.sleep(0.1)
    del batches
    if init is not None:  # some releases of torch wait again after SIGTERM
        assert len([seconds for seconds in waits if seconds]) <= 2
        for process in processes:
            process.kill()
    else:
        assert waits[0] > 0 and waits[1:4] == [0, 0, 0]
    for process in processes:
        join(process, 30)
        assert process.exitcode == (-signal.SIGKILL if init else -signal.SIGTERM)


def intact(dataset):
    return bool((dataset.array == 7).all()) and dataset.records[-1] == (49_999, "x")


def large_dataset():
    records = [(number, "x") for number in range(50_000)]
    return Holding(intact, array=np.full(24 * MIB, 7, np.uint8), records=records)


def seconds_to_start(dataset, method):
    for _ in range(1 + (method == "forkserver")):  # the first waits for the server
        began = time.monotonic()
        assert all(workers(dataset, 2, method))
    return time.monotonic() - began


@pytest.mark.parametrize(
    ("method", "rounds"),
    [
        ("forkserver", 4),
        ("fork", 3),
        pytest.param("forkserver", 150, marks=LONG),
        pytest.param("spawn", 15, marks=LONG),
    ],
)
def test_worker_that_is_killed_at_any_point_of_its_start_is_named(method, rounds):
    dataset, draw = large_dataset(), random.Random(rounds)
    longest = seconds_to_start(dataset, method)
    for _ in range(rounds):
        batches = iter(loader(dataset, None, sampler=range(999), multiprocessing_context=method))
        time.sleep(longest * draw.random() ** 3)
        victim = draw.choice(batches._workers).pid
        os.kill(victim, signal.SIGKILL)
        with pytest.raises(RuntimeError, match=rf"(?s)pid {victim}.*SIGKILL"):
            for is_intact in batches:
                assert is_intact
        pids = [worker.pid for worker in batches._workers]
        batches._shutdown_workers()
        assert all(map(has_ended, pids)) and not copies()


def be_killed_while_workers_start(method, share):
    shmpool.enable(size="4MiB")
    dataset = large_dataset()
    delay = abs(share) * (seconds_to_start(dataset, method) if share > 0 else 3)
    threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    while True:
        assert all(workers(dataset, 2, method))


@pytest.mark.parametrize(
    ("method", "seed"),
    [
        ("forkserver", 1),
        *(pytest.param("forkserver", seed, marks=LONG) for seed in range(2, 22)),
        *(pytest.param("spawn", seed, marks=LONG) for seed in range(22, 30)),
    ],
)
def test_nothing_is_left_of_a_trainer_that_is_killed_at_any_point_of_the_start(method, seed):
    # With a negative share it is killed in its first start, while a fork server is importing.
    share = random.Random(seed).random() * (-1 if seed % 4 == 0 else 1)
    # The call returns only when no process has the job's stdout open, so none has the copy either.
    _, err = call(be_killed_while_workers_start, method, share, status=-signal.SIGKILL, timeout=90)
    assert "AssertionError" not in err and "shmpool could not" not in err
