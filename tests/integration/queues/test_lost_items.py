"""Programs in which an item, or a whole job, could be lost where stock loses nothing."""

import builtins
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection

import numpy as np
import pytest
import torch

import shmpool
from carriers import (
    FORK,
    PATIENCE,
    PIECE,
    Usage,
    batch,
    finish,
    holds,
    moves_in_place,
    receive,
    reuse_free_blocks,
    running,
)
from forked import in_fork
from full_pools import make_room_for, slowly
from support import MIB, Numbered, call, check_epoch, loader, pattern, python

pytestmark = [pytest.mark.usefixtures("no_pool_yet"), pytest.mark.timeout(120)]


@pytest.mark.usefixtures("pool")
@pytest.mark.parametrize("count", [200, pytest.param(50_000, marks=pytest.mark.long)])
def test_executor_fails_unpicklable_tasks_on_its_feeders_thread(count):
    def job():
        threads = set()
        with ProcessPoolExecutor(1, FORK) as executor:
            hook = executor._call_queue._on_queue_feeder_error
            executor._call_queue._on_queue_feeder_error = lambda *failure: (
                threads.add(threading.current_thread().name),
                hook(*failure),
            )
            with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
                list(executor.map(lambda x: x, range(count)))
        assert threads == {"QueueFeederThread"}

    in_fork(job, seconds=100)


def put_first_from_two_threads():
    stock, queue = builtins.__import__, FORK.Queue()

    def slow_import(*arguments, **options):
        time.sleep(0.01)
        return stock(*arguments, **options)

    threads = [threading.Thread(target=queue.put, args=(pattern(1),)) for _ in range(2)]
    builtins.__import__ = slow_import
    for thread in threads:
        thread.start()
    assert holds(receive(queue), 1) and holds(receive(queue), 1)


def test_two_threads_make_the_first_put_under_an_import_hook():
    call(put_first_from_two_threads, env={"SHMPOOL": "1"}, timeout=60)


ITEMS = {"tensor": lambda: pattern(1, 4 * PIECE), "array": lambda: pattern(1, 4 * PIECE).numpy()}


def is_the_item(item):
    return holds(torch.as_tensor(item), 1)


@pytest.mark.usefixtures("pool")
@pytest.mark.parametrize("name", ITEMS)
@pytest.mark.parametrize("duplex", [True, False])
@pytest.mark.parametrize("when", ["before", "after"])
def test_message_is_read_through_a_duplicate_of_a_closed_end(name, duplex, when):
    reader, writer = FORK.Pipe(duplex)
    duplicate = Connection(os.dup(reader.fileno()))
    sender = threading.Thread(target=lambda: writer.send(ITEMS[name]()))
    if when == "before":
        sender.start()
        assert reader.poll(PATIENCE)
    reader.close()
    if when == "after":
        sender.start()
        assert duplicate.poll(PATIENCE)
    shmpool.stats()
    others = reuse_free_blocks()
    assert is_the_item(duplicate.recv()) and all((other == -1).all() for other in others)
    sender.join()


@pytest.mark.usefixtures("pool")
def test_another_program_reads_what_was_sent_before_its_end_was_closed_here():
    mine, theirs = FORK.Pipe()
    code = f"""if True:
        from multiprocessing.connection import Connection
        input()
        end = Connection({theirs.fileno()})
        end.send(int(end.recv().sum()))
    """
    options = {"pass_fds": [theirs.fileno()], "stdin": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **options) as program:
        mine.send(np.ones(15_000))
        theirs.close()
        shmpool.stats()
        program.communicate(b"\n", PATIENCE)
        assert receive(mine) == 15_000


def test_globals_are_finalized_at_exit_and_may_still_send():
    code = """if True:
        import multiprocessing, shmpool
        class Sent:
            def method(self): pass
        class Last:
            def __del__(self):
                self.ends[0].send("closing")
                print(self.ends[1].recv(), file=self.file, flush=True)
        last = Last()
        last.ends, last.file = multiprocessing.Pipe(), open(1, "w")
        last.ends[1].send(Sent())
    """
    assert python("-c", code, env={"SHMPOOL": "1"}) == ("closing\n", "")


@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue"])
@pytest.mark.parametrize("switch", [pytest.param("0", marks=pytest.mark.long), "1"])
def test_finalizer_may_put_at_exit_on_a_queue_that_was_used(kind, switch):
    """No thread can start by then. TorchRL's collectors do this."""
    code = f"""if True:
        import multiprocessing, shmpool
        class Last:
            def __del__(self):
                self.queue.put("stop")
                print("ended", file=self.file, flush=True)
        last = Last()
        last.queue, last.file = multiprocessing.{kind}(), open(1, "w")
        last.queue.put("go")
        last.queue.get()
    """
    assert python("-c", code, env={"SHMPOOL": switch}, timeout=20)[0] == "ended\n"


@moves_in_place
@pytest.mark.usefixtures("pool")
def test_messages_kept_for_a_duplicate_come_back_when_it_is_closed():
    usage, (reader, writer) = Usage(), FORK.Pipe(False)
    duplicate = Connection(os.dup(reader.fileno()))
    writer.send(ITEMS["tensor"]())
    reader.close()
    assert usage.bytes() >= 4 * PIECE
    duplicate.close()
    usage.wait_for_return()
    with pytest.raises(BrokenPipeError):
        writer.send(ITEMS["tensor"]())
    usage.wait_for_return()


@pytest.mark.usefixtures("pool")
@pytest.mark.parametrize("name", [pytest.param("tensor", marks=moves_in_place), "array"])
def test_bytes_of_a_message_can_be_loaded_after_its_pipe_is_closed(name):
    reader, writer = FORK.Pipe(False)
    with running(lambda: writer.send(ITEMS[name]())):
        data = reader.recv_bytes()
    reader.close()
    writer.close()
    shmpool.stats()
    reuse_free_blocks()
    assert is_the_item(pickle.loads(data))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
def test_childs_batch_is_received_after_setuid():
    def job():
        import multiprocessing.resource_sharer  # nobody may be unable to read Python's own files

        shmpool.enable(size="4MiB")
        batch(0)
        os.setuid(65534)
        multiprocessing.current_process()._config.pop("tempdir", None)
        mine, theirs = FORK.Pipe()

        def forward():
            shmpool.enable(size="4MiB", directory="/dev/shm")  # a pool of its own
            theirs.send(kept := batch(1))
            theirs.recv()
            assert holds(kept, 2)

        with running(forward):
            assert holds(receive(mine).add_(1), 2)
            mine.send("done")

    in_fork(job)


@pytest.mark.long
def test_worker_behind_a_launcher_that_does_not_exec_is_given_room(tmp_path):
    def job():
        launcher = tmp_path / "launcher"
        launcher.write_text(f'#!/bin/sh\n{sys.executable} "$@"\nexit $?\n')
        launcher.chmod(0o755)
        multiprocessing.set_executable(str(launcher))
        make_room_for(2)
        options = {"num_workers": 1, "multiprocessing_context": "spawn"}
        check_epoch(slowly(loader(Numbered(12, MIB), **options)), 12)

    in_fork(job, seconds=100)


@pytest.mark.usefixtures("pool")
@pytest.mark.parametrize("make", [pytest.param(torch.ones, marks=moves_in_place), np.ones])
def test_backlog_of_a_producer_that_cancels_its_join_comes_back(make):
    usage, queue = Usage(), FORK.Queue()

    def produce():
        queue.cancel_join_thread()
        for _ in range(600):
            queue.put(make(PIECE // 4))
        time.sleep(0.2)

    finish(produce)
    count = 0
    while not queue.empty():
        count += bool((receive(queue) == 1).all())
    assert 0 < count < 600
    usage.wait_for_return()


def test_child_of_a_program_that_never_turned_the_pool_on_is_sent_nothing():
    code = """if True:
        import multiprocessing, sys, shmpool, torch
        shmpool._activate._follow_choice()  # as receiving a block does
        check = "import sys; assert 'shmpool' not in sys.modules"
        child = multiprocessing.get_context("spawn").Process(target=exec, args=(check,))
        child.start(); child.join(); sys.exit(child.exitcode)
    """
    python("-c", code)
