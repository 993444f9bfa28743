"""A Pool whose process is killed still waits for ever, but says why within seconds."""

import ctypes
import faulthandler
import json
import multiprocessing
import multiprocessing.pool
import os
import signal
import sys
import time
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import pytest

import shmpool
from forked import FORK, Warnings, in_fork
from machines import GIB, Machine
from support import wait_until

pytestmark = pytest.mark.usefixtures("no_pool_yet")


def get_killed(root=None):
    if root is not None:
        machine = Machine(root)
        machine.join(2)
        machine.group(8 * GIB, charged=GIB, kills=3)
    os.kill(os.getpid(), signal.SIGKILL)


def abort():
    faulthandler.disable()  # the test runner's
    os.abort()


def warnings_after(*tasks, context=FORK):
    """In a new process, since one that has warned of many deaths warns of fewer."""
    return json.loads(
        in_fork(lambda: print(json.dumps(end_processes(tasks, context)))).splitlines()[-1]
    )


def end_processes(tasks, context):
    """Each task ends its process. The Pool goes on, and the task's result never comes."""
    shmpool.enable(size="4MiB")
    with Warnings() as warnings, context.Pool(2) as pool:
        for count, (task, *arguments) in enumerate(tasks, 1):
            pids = {process.pid for process in pool._pool}
            lost = pool.apply_async(task, arguments)
            wait_until(lambda: len(warnings.messages) == count)  # noqa: B023
            assert pool.map(abs, [-1, -2]) == [1, 2] and not lost.ready()
            [dead] = pids - {process.pid for process in pool._pool}
            assert f"(pid {dead})" in warnings.messages[-1]
            wait_until(lambda: len(pool._pool) == 2)
    assert len(warnings.messages) == len(tasks)
    return warnings.messages


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_death_is_warned_of_with_its_pid_and_cause(method):
    context = multiprocessing.get_context(method)
    tasks = (get_killed,), (abort,), (os._exit, 3)
    killed, aborted, exited = warnings_after(*tasks, context=context)
    assert "got SIGKILL" in killed and "OOM killer is ruled out" in killed
    assert "SIGABRT" in aborted and "failed an assertion" in aborted
    assert "exited with status 3" in exited


@pytest.mark.parametrize(
    "task", [(sys.exit, 1), (sys.exit, "why"), (sys.exit,), (os._exit, 1)], ids=str
)
def test_task_that_exits_is_warned_of(task):
    [warning] = warnings_after(task)
    assert f"exited with status {len(task) - 1}" in warning and "is lost" in warning


@pytest.mark.parametrize(("task", "cause"), [(get_killed, "got SIGKILL"), (abort, "SIGABRT")])
def test_broken_executor_names_the_pid_and_the_cause(task, cause):
    shmpool.enable(size="4MiB")
    with ProcessPoolExecutor(1, FORK) as executor:
        pid = executor.submit(os.getpid).result(30)
        futures = [executor.submit(time.sleep, 0.1), *(executor.submit(task) for _ in range(4))]
        errors = [future.exception(30) for future in futures[1:]]
    for error in errors:
        assert type(error) is BrokenProcessPool and "terminated abruptly" in str(error)
        assert str(error).count(f"process {pid} ") == 1 and cause in str(error)


def test_oom_kill_is_explained_and_is_not_blamed_for_the_next_death(machine):
    machine.join(2)
    machine.group(8 * GIB, charged=GIB, kills=2)
    first, *later = warnings_after((get_killed, machine.root), (get_killed,), (get_killed,))
    assert "oom_kill count rose by 1" in first and "limit is 8 GiB" in first
    assert "belongs to the workers" in first and "num_workers" not in first
    assert all("OOM killer is ruled out" in each for each in later)


def test_healthy_pools_get_no_warning():
    shmpool.enable(size="4MiB")
    with Warnings() as warnings:
        with FORK.Pool(2, maxtasksperchild=1) as pool:
            assert pool.map(abs, range(-6, 0), 1) == [6, 5, 4, 3, 2, 1]
            pool.apply_async(time.sleep, [600])  # and it is terminated while it is busy
        with multiprocessing.pool.ThreadPool(2) as threads:
            assert threads.map(abs, [-1]) == [1]
    assert warnings.messages == []


def test_pool_whose_processes_keep_crashing_does_not_flood_the_log():
    def crash():
        faulthandler.disable()
        starts.release()
        ctypes.string_at(0)

    def job():
        shmpool.enable(size="4MiB")
        with Warnings() as warnings, FORK.Pool(1, crash):
            assert all(starts.acquire(timeout=20) for _ in range(14))
        assert 8 <= len(warnings.messages) < 12 and "SIGSEGV" in warnings.messages[0]

    starts = FORK.Semaphore(0)
    in_fork(job)


def test_with_diagnosis_off_a_death_is_silent(monkeypatch):
    monkeypatch.setenv("SHMPOOL_DIAGNOSE", "off")
    shmpool.enable(size="4MiB")
    with Warnings() as warnings, FORK.Pool(1) as pool:
        pool.apply_async(get_killed)
        assert pool.apply(abs, [-1]) == 1
    assert warnings.messages == []
