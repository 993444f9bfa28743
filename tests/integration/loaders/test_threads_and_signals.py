"""The program's other threads and its signal handlers keep working, and harm no loader."""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest
import torch
from torch.multiprocessing import set_sharing_strategy

import shmpool
from carriers import moves_in_place
from forked import FORK, Warnings, fork, in_fork, shared_bytes, succeeded
from machines import GIB
from support import MIB, Numbered, check, check_epoch, churn, items, loader, pattern, wait_until

pytestmark = pytest.mark.usefixtures("no_pool_yet")


def another_thread_sees_it_half_done(reserve):
    before, seen, done = shared_bytes(), set(), threading.Event()

    def watch():
        while not done.is_set():
            seen.add((shared_bytes() - before) // MIB)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    reserve(512 * MIB)
    done.set()
    watcher.join()
    return any(80 < size < 480 for size in seen)


@pytest.mark.parametrize(
    "reserve",
    [
        shmpool.enable,
        pytest.param(
            lambda size: torch.empty(size, dtype=torch.uint8).share_memory_(), marks=moves_in_place
        ),
    ],
    ids=["enable", "share_memory_"],
)
def test_other_threads_run_during_a_large_reservation(reserve):
    def job():
        shmpool.enable(size=0)
        assert another_thread_sees_it_half_done(reserve)

    in_fork(job)


@pytest.mark.usefixtures("pool")
def test_workers_other_threads_run_while_the_pool_grows():
    def make(_):
        return another_thread_sees_it_half_done(lambda size: shmpool.empty(size, dtype=torch.uint8))

    assert list(items(make)) == [True]


class Alarm(Exception):
    pass


def ring(*_):
    raise Alarm


def test_fork_ends_or_can_be_interrupted_while_a_user_of_the_pool_is_stopped():
    def job():
        shmpool.enable(size="4MiB")
        done, reused = FORK.RawValue("b"), FORK.Event()

        def make(index):
            # This spends much of its time under the pool's lock.
            while index and not done.value:
                shmpool.trim()
                shmpool.stats()
            return pattern(index)

        def read_later():
            reused.wait()
            assert torch.equal(kept[0], pattern(0)), "a child's batch was reused"

        batches = iter(items(make, 2))
        kept, worker = [next(batches)], psutil.Process(batches._workers[0].pid)
        signal.signal(signal.SIGALRM, ring)
        earlier = set(psutil.Process().children())
        for _ in range(12):
            time.sleep(0.01)
            worker.suspend()
            wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
            with contextlib.suppress(Alarm):
                signal.setitimer(signal.ITIMER_REAL, 0.15)
                fork(read_later)
                signal.setitimer(signal.ITIMER_REAL, 0)
            worker.resume()
        done.value = True
        assert torch.equal(next(batches), pattern(1))
        kept.clear()
        churn()
        children = set(psutil.Process().children()) - earlier
        reused.set()
        assert children and all(succeeded(child.pid) for child in children)

    in_fork(job, seconds=40)


class SignalOnArrival:
    """The first process to unpickle one gets a signal in the middle of doing so."""

    sent = False

    def __reduce__(self):
        return signal_once, ()


def signal_once():
    if not SignalOnArrival.sent:
        SignalOnArrival.sent = True
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize("kind", [TimeoutError, Alarm, KeyboardInterrupt])
def test_handlers_exception_while_a_batch_is_opened_comes_at_once_and_loses_no_batch(kind):
    def job():
        error, interrupted = kind("time is up"), FORK.Event()

        def handler(*_):
            interrupted.set()
            raise error

        def make(index):
            if index == 0:
                interrupted.wait()
            return pattern(index), SignalOnArrival() if index == 1 else None, pattern(-index)

        shmpool.enable(size="4MiB")
        signal.signal(signal.SIGUSR1, handler)
        batches = iter(items(make, 6, num_workers=2, timeout=5))
        with pytest.raises(kind) as caught:
            next(batches)
        assert caught.value is error
        for index, (first, _, last) in zip(range(6), batches, strict=True):
            assert torch.equal(first, pattern(index)) and torch.equal(last, pattern(-index))

    in_fork(job)


class CountsItsArrivals:
    arrivals = 0

    def __init__(self, seconds):
        self.seconds = seconds

    def __setstate__(self, state):
        CountsItsArrivals.arrivals += 1
        signal.setitimer(signal.ITIMER_REAL, 0.05 * bool(state["seconds"]))
        time.sleep(state["seconds"])
        raise OSError("this has no errno, and is no alarm")


class Ringer:
    def __call__(self, *_):
        raise Alarm

    ring = __call__


@pytest.mark.parametrize(
    "handler", [ring, functools.partial(ring, 1), Ringer(), Ringer().ring], ids=type
)
def test_alarm_during_a_slow_unpickle_comes_at_once_and_no_hook_runs_twice(handler):
    def job():
        shmpool.enable(size="4MiB")
        signal.signal(signal.SIGALRM, handler)
        batches = iter(items(lambda index: CountsItsArrivals(600 * index), 2))
        with pytest.raises(OSError, match="no errno"):
            next(batches)
        with pytest.raises(Alarm) as caught:
            next(batches)
        assert CountsItsArrivals.arrivals == 2 and caught.value.args == ()

    in_fork(job)


CHANGES = {
    "disable": lambda _: shmpool.disable(),
    "another_strategy": lambda _: set_sharing_strategy("file_descriptor"),
    "another_directory": lambda directory: shmpool.enable(size="2MiB", directory=directory),
    "enable": lambda _: shmpool.enable(size="2MiB"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_choice_that_changes_between_two_workers_starts_harms_no_loader(change, tmp_path):
    def job():
        other = threading.Thread(target=CHANGES[change], args=(tmp_path,))

        def after_a_start():
            if other.ident is None:
                other.start()
                other.join(1)

        if change != "enable":
            shmpool.enable(size="4MiB")
        os.register_at_fork(after_in_parent=after_a_start)
        for _ in range(2):
            check_epoch(loader(Numbered(12), multiprocessing_context="fork", timeout=5), 12)
            other.join()

    in_fork(job)


def test_memory_is_sampled_safely_while_another_thread_starts_a_loader(machine, monkeypatch):
    def job():
        others = []

        def pid(process):
            """Whenever the main thread looks at a worker, another thread gets its turn."""
            if threading.current_thread() is threading.main_thread() and len(others) < 6:
                others.append(threads.submit(iter, items(int, 3)))
                concurrent.futures.wait(others, 0.5)
            return process.ident

        def visit(_):
            time.sleep(0 if warned.value else 0.1)

        machine.join(2)
        machine.group(8 * GIB, charged=0)
        shmpool.enable(size="4MiB")
        warned = FORK.RawValue("b")
        batches = iter(loader(Numbered(200, visit=visit), multiprocessing_context="fork"))
        machine.group(8 * GIB, charged=8 * GIB, cache=GIB // 2)
        with concurrent.futures.ThreadPoolExecutor(1) as threads, Warnings() as warnings:
            monkeypatch.setattr(multiprocessing.process.BaseProcess, "pid", property(pid))
            for batch in batches:
                assert check(batch)
                warned.value = bool(warnings.messages)
        assert len(warnings.containing("memory limit of 8 GiB")) == 1
        assert all(list(other.result()) == [0, 1, 2] for other in others)

    in_fork(job)
