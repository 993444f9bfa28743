"""How workers begin and end: the fork server, a fork's collector, kills, and leaving a loop."""

import gc
import json
import multiprocessing
import os
import random
import re
import signal
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
from torch.utils.data import _utils

import shmpool
from forked import FORK, fork, has_ended, in_fork, succeeded
from held_datasets import Holding, copies, workers
from support import (
    FEW_CORES,
    HELPERS,
    MIB,
    START_METHODS,
    Numbered,
    call,
    check_epoch,
    items,
    loader,
    python,
)

LONG = pytest.mark.long
NEW_INTERPRETERS = pytest.mark.parametrize(
    "method", ["forkserver", pytest.param("spawn", marks=LONG)]
)

pytestmark = [pytest.mark.usefixtures("pool"), pytest.mark.filterwarnings(FEW_CORES)]


def served(*steps, folder=""):
    path = os.pathsep.join(map(str, [HELPERS / "programs", folder]))
    out, err = python("-m", "served", *steps, env={"SHMPOOL": "1", "PYTHONPATH": path})
    assert err == ""
    return json.loads(out)


@pytest.mark.parametrize("steps", [["early"], pytest.param([], marks=LONG)], ids=str)
def test_workers_find_torch_imported_and_the_programs_other_children_do_not(steps):
    in_workers, in_pool = served(*steps)
    for seen in in_workers:
        assert seen["found"] == ["colorsys", "torch"] and seen["variables"] == []
        assert seen["server's threads"] == 1 and "memfd" not in str(seen["server's files"])
    assert len({draw for seen in in_workers for draw in seen["draws at import"]}) == 4
    assert in_pool == ["colorsys"]


@LONG
def test_seed_that_the_users_preloading_sets_is_kept(tmp_path):
    seeding = "import numpy, torch; torch.manual_seed(1); numpy.random.seed(1)"
    (tmp_path / "seeding.py").write_text(seeding)
    (first, second), _ = served("seeding", folder=tmp_path)
    assert first["draws at import"] == second["draws at import"]


LOADS = """
import torch
if __name__ == "__main__":
    import shmpool
    shmpool.enable()
    options = {"num_workers": 1, "timeout": 60, "multiprocessing_context": "forkserver"}
    print(*torch.utils.data.DataLoader(range(2), None, **options))
"""


@pytest.mark.parametrize(
    ("then", "variable", "as_module"),
    [
        ("", "0", True),
        ("import torch", "1", True),
        pytest.param("", "1", False, marks=LONG),
        pytest.param("", "1", True, marks=LONG),
    ],
)
def test_library_that_must_come_before_torch_does_so_in_workers(
    then, variable, as_module, tmp_path
):
    (tmp_path / "first.py").write_text(f"import sys\nassert 'torch' not in sys.modules\n{then}")
    (tmp_path / "script.py").write_text(f"import first{LOADS}")
    program = ["-m", "script"] if as_module else [tmp_path / "script.py"]
    assert python(*program, env={"SHMPOOL": variable, "PYTHONPATH": str(tmp_path)}) == ("0 1\n", "")


UNGUARDED = """
import sys, torch
class Squares:
    __len__, __getitem__ = lambda _: 2, lambda _, index: index**2
list(torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context=sys.argv[1]))
"""


@NEW_INTERPRETERS
@pytest.mark.parametrize(
    ("is_script", "cure"),
    [(True, 'under `if __name__ == "__main__":`'), (False, "import Squares, .* of a module")],
    ids=["no main guard", "class from python -c"],
)
def test_trainers_exception_gives_the_cure(is_script, cure, method, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    program = [tmp_path / "script.py"] if is_script else ["-c", UNGUARDED]
    _, err = python(*program, method, env={"SHMPOOL": "1"}, status=1)
    assert re.search(f"{cure}.*multiprocessing_context='fork'", err.splitlines()[-1]), err


class Sleeping:
    """Unpickling it takes that long, as a slow import would."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        return time.sleep, (self.seconds,)


def nothing(_):
    return 0


@NEW_INTERPRETERS
@pytest.mark.parametrize("rest", [bytes(MIB), np.zeros(MIB)], ids=["bytes", "array"])
def test_timeout_does_not_count_the_reading_of_a_large_dataset(rest, method):
    dataset = Holding(nothing, slow=Sleeping(2.5), rest=rest)
    assert list(workers(dataset, 2, method, timeout=2)) == [0, 0]


@pytest.mark.parametrize("size", [0, MIB])
def test_timeout_counts_what_follows_the_last_of_a_dataset(size, monkeypatch):
    monkeypatch.setattr(_utils, "MP_STATUS_CHECK_INTERVAL", 0.1)
    dataset = Holding(nothing, first=[bytes(size), np.zeros(size)], stuck=Sleeping(100))
    with pytest.raises(RuntimeError, match="timed out after"):
        list(workers(dataset, 1, timeout=0.3))


class Broken:
    def __reduce__(self):
        raise BrokenPipeError("the program's own")


@pytest.mark.parametrize("method", START_METHODS[1:])
def test_broken_pipe_while_a_childs_arguments_are_pickled_stays_that_error(method):
    with pytest.raises(BrokenPipeError, match="the program's own"):
        multiprocessing.get_context(method).Process(target=id, args=[Broken()]).start()
    with pytest.raises(BrokenPipeError, match="the program's own"):
        iter(workers(Holding(part=Broken()), 1, method))


def fail_and_keep_the_exception():
    def threads():
        return psutil.Process().num_threads() - threading.active_count()

    before = threads()
    shmpool.enable(size="4MiB")
    check_epoch(loader(Numbered(2, 4 * MIB), multiprocessing_context="fork"), 2)
    with pytest.raises(BrokenPipeError) as kept:
        iter(workers(Holding(part=Broken()), 1, "spawn"))
    time.sleep(0.3)
    assert threads() > before and kept


def test_background_thread_runs_while_the_exception_of_a_failed_start_is_kept():
    in_fork(fail_and_keep_the_exception)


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


class Locking:
    """Item 1 takes longer than stock waits for one worker, but not as long as for two."""

    def __init__(self, context):
        self.lock, self.inside = context.Lock(), context.Event()

    def __getitem__(self, index):
        if index:
            with self.lock:
                self.inside.set()
                time.sleep(1.4)
        return index


@pytest.mark.parametrize("method", ["fork", "forkserver", pytest.param("spawn", marks=LONG)])
def test_leaving_a_loop_gives_a_busy_worker_as_long_as_stock_does(method, monkeypatch):
    dataset = Locking(multiprocessing.get_context(method))
    options = {"multiprocessing_context": method, "num_workers": 2}
    batches = iter(loader(dataset, None, sampler=[0, 0, 1], **options))
    assert [next(batches), next(batches)] == [0, 0] and dataset.inside.wait(60)
    os.kill(batches._workers[1].pid, signal.SIGSTOP)  # so that stock waits for it too
    monkeypatch.setattr(_utils, "MP_STATUS_CHECK_INTERVAL", 1)
    idle = batches._workers[1]
    del batches
    idle.kill()
    assert dataset.lock.acquire(block=False)


def test_leaving_a_loop_does_not_end_a_worker_that_stock_would_have_waited_for(monkeypatch):
    batches = iter(workers(Holding(nothing, slow=Sleeping(1.5), rest=bytes(MIB)), 1))
    [worker] = batches._workers
    monkeypatch.setattr(_utils, "MP_STATUS_CHECK_INTERVAL", 1)
    del batches
    assert worker.exitcode == 0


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
