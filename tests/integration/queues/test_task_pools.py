"""Tensors as the arguments and results of a multiprocessing Pool or a ProcessPoolExecutor."""

import contextlib
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.pool import MaybeEncodingError

import joblib
import psutil
import pytest
import torch
import torch.multiprocessing as mp

import shmpool
from carriers import (
    FORK,
    PATIENCE,
    PIECE,
    Usage,
    batch,
    holds,
    memory_short,
    methods,
    moves_in_place,
    no_file_for_each_tensor,
    reuse_free_blocks,
    task_pool,
    too_large,
)
from forked import in_fork
from support import MIB, ROOT, Unloadable, pattern, python, wait_until

both_kinds = pytest.mark.parametrize("kind", ["Pool", "executor"])
replaces_processes = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="max_tasks_per_child is new in Python 3.11"
)


def increment(tensor):
    return tensor.add_(1)


def small(index):
    return pattern(index, 64)


@both_kinds
def test_arguments_and_results_write_through_and_a_batch_never_moves(pool, kind):
    with task_pool(kind) as run:
        private, loaded = pattern(1), batch(5)
        address = loaded.data_ptr()
        for tensor in (private, loaded):
            run(increment, tensor).add_(1)
    assert holds(private, 3) and holds(loaded, 7) and loaded.data_ptr() == address


@moves_in_place
@pytest.mark.parametrize("method", methods())
def test_pool_returns_thousands_of_results_with_no_file_for_each(pool, method):
    argument = pattern(1)
    with no_file_for_each_tensor(), mp.get_context(method).Pool(1) as processes:
        results = processes.map_async(small, range(3000), 10).get(PATIENCE)
        processes.apply_async(increment, [argument]).get(PATIENCE)
    reuse_free_blocks()
    assert all(holds(result, index) for index, result in enumerate(results)) and holds(argument, 2)


@moves_in_place
@pytest.mark.parametrize("method", methods("forkserver"))
def test_executor_returns_thousands_of_results_with_no_file_for_each(pool, method):
    argument = pattern(1)
    with no_file_for_each_tensor(), ProcessPoolExecutor(1, mp.get_context(method)) as executor:
        results = list(executor.map(small, range(3000), chunksize=10, timeout=PATIENCE))
        executor.submit(increment, argument).result(PATIENCE)
    reuse_free_blocks()
    assert all(holds(result, index) for index, result in enumerate(results)) and holds(argument, 2)


def wait_for_death(pid):
    """As a callback, this keeps the next result unread until its sender has gone."""

    def dead():
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            # Under gVisor, a process can be a zombie before its descriptors are closed.
            is_zombie = psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
            return is_zombie and not os.listdir(f"/proc/{pid}/fd")
        return True

    wait_until(dead)


@contextlib.contextmanager
def read_after_death(kind, method, function, *arguments):
    """Yield a getter for the result of a process's last task, and a way to run another task."""
    context = mp.get_context(method)
    if kind == "Pool":
        with context.Pool(1, maxtasksperchild=2) as processes:
            processes.apply_async(os.getpid, callback=wait_for_death)
            last = processes.apply_async(function, arguments)
            yield last.get, lambda *task: processes.apply_async(task[0], task[1:]).get(PATIENCE)
    else:
        with ProcessPoolExecutor(1, context, max_tasks_per_child=2) as executor:
            executor.submit(os.getpid).add_done_callback(lambda pid: wait_for_death(pid.result()))
            last = executor.submit(function, *arguments)
            yield last.result, lambda *task: executor.submit(*task).result(PATIENCE)


LONG_EXECUTORS = [
    pytest.param("executor", method, marks=[pytest.mark.long, replaces_processes])
    for method in ("spawn", "forkserver")
]


@moves_in_place
@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("Pool", "fork"),
        pytest.param("Pool", "spawn", marks=pytest.mark.long),
        pytest.param("Pool", "forkserver", marks=pytest.mark.long),
        *LONG_EXECUTORS,
    ],
)
def test_result_outlives_the_process_that_made_it(pool, kind, method):
    with read_after_death(kind, method, small, 1) as (result, run):
        assert holds(result(PATIENCE), 1) and holds(run(small, 2), 2)


@moves_in_place
def test_pool_that_replaces_its_process_after_each_task_returns_every_result(pool):
    with FORK.Pool(2, maxtasksperchild=1) as processes:
        results = processes.map_async(small, range(12), 1).get(PATIENCE)
    assert all(holds(result, index) for index, result in enumerate(results))


def load_a_batch():
    multiprocessing.current_process().daemon = False
    return batch(1)


@pytest.mark.parametrize(("kind", "method"), [("Pool", "spawn"), *LONG_EXECUTORS])
def test_batch_from_a_dead_process_with_its_own_pool_fails_only_its_task(pool, kind, method):
    with read_after_death(kind, method, load_a_batch) as (result, run):
        with pytest.raises(RuntimeError, match="shmpool"):
            result(PATIENCE)
        assert run(abs, -3) == 3


def wait_for_good(_):
    signal.pause()


@moves_in_place
def test_tasks_of_a_terminated_pool_come_back(pool):
    usage = Usage()
    for _ in range(3):
        with FORK.Pool(1) as processes:
            for index in range(8):
                processes.apply_async(wait_for_good, [pattern(index, PIECE)])
            wait_until(lambda: usage.bytes() >= 8 * PIECE)
        del processes
        usage.wait_for_return()


def test_terminate_returns_when_it_kills_a_process_that_is_sending():
    is_busy = FORK.Event()

    def die_with_the_lock(*_):
        multiprocessing.current_process()._args[1]._wlock.acquire()  # of the results' queue
        os._exit(7)

    def stay_busy():
        signal.signal(signal.SIGTERM, die_with_the_lock)
        is_busy.set()
        while True:
            time.sleep(0.01)

    def job():
        def late_tasks():
            is_reading.set()
            multiprocessing.connection.wait([victim.sentinel])
            yield 1

        shmpool.enable(size=0)
        is_reading = threading.Event()
        with FORK.Pool(1, stay_busy) as processes:
            [victim] = processes._pool
            processes.imap(abs, late_tasks())  # the Pool's task thread ends only after the kill
            assert is_busy.wait(PATIENCE) and is_reading.wait(PATIENCE)
        assert victim.exitcode == 7

    in_fork(job)


@moves_in_place
@both_kinds
def test_dropped_results_come_back_while_the_processes_live(pool, kind):
    with task_pool(kind) as run:
        usage = Usage()
        results = [run(pattern, index, PIECE) for index in range(8)]
        assert usage.bytes() >= 8 * PIECE
        results.clear()
        run(abs, 0)  # the threads of a Pool keep the last result until the next one
        usage.wait_for_return()


@both_kinds
@pytest.mark.parametrize("direction", ["argument", "result"])
def test_short_memory_fails_only_the_task_that_needs_it(machine, pool, kind, direction):
    with task_pool(kind) as run:
        assert holds(run(small, 1), 1)
        task = (len, too_large()) if direction == "argument" else (too_large,)
        with memory_short(machine):
            with pytest.raises(shmpool.OutOfSharedMemoryError):
                run(*task)
            assert run(abs, -3) == 3
        assert holds(run(small, 2), 2)


def unpicklable():
    return small(1), threading.Lock()


@both_kinds
def test_other_pickling_errors_fail_one_task_as_on_stock(pool, kind):
    with task_pool(kind) as run:
        with pytest.raises(TypeError, match="pickle"):
            run(len, unpicklable())
        with pytest.raises(MaybeEncodingError if kind == "Pool" else TypeError, match="pickle"):
            run(unpicklable)
        assert holds(run(small, 2), 2)


class TwoPartError(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")


def raise_two_part_error(size):
    raise TwoPartError(404, "no such shard" + " " * size)


@both_kinds
@pytest.mark.parametrize("size", [0, MIB])
def test_exception_that_cannot_be_unpickled_fails_only_its_task(pool, kind, size):
    with task_pool(kind) as run:
        with pytest.raises(RuntimeError, match="could not unpickle") as caught:
            run(raise_two_part_error, size)
        assert "TwoPartError: 404: no such shard" in str(caught.value)
        assert "in raise_two_part_error" in str(caught.value)
        with pytest.raises(ZeroDivisionError):
            run(divmod, 1, 0)
        assert run(abs, -3) == 3


@pytest.mark.parametrize("task", [(Unloadable,), (id, Unloadable())], ids=["result", "argument"])
def test_pool_does_not_hang_on_what_it_cannot_unpickle(pool, task):
    with task_pool("Pool") as run:
        with pytest.raises(ValueError, match="not a number"):
            run(*task)
        assert run(abs, -3) == 3


def large_from_numpy():
    return torch.from_numpy(torch.arange(8, dtype=torch.int32).numpy().repeat(MIB // 4))


@moves_in_place
@both_kinds
def test_forked_process_returns_a_large_tensor_after_a_parallel_operation(pool, kind):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = large_from_numpy().add_(1).sub_(1)
        with task_pool(kind) as run:
            assert torch.equal(run(large_from_numpy), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.long
def test_joblib_returns_tensors(pool):
    results = joblib.Parallel(2)(joblib.delayed(torch.neg)(small(index)) for index in range(20))
    assert [holds(-result, index) for index, result in enumerate(results)] == [True] * 20


def test_actor_learner_example_learns():
    out, err = python(ROOT / "examples/actor_learner.py", env={"SHMPOOL": "1"})
    first, *_, last = map(float, re.findall(r"reward (\S+)", out))
    assert first < 0.5 and last > 0.8 and err == ""
