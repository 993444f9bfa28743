"""Torchdata's loader has its own worker loop and iterator, and must fail as clearly as torch's."""

import logging
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import shmpool
from support import MIB, Numbered, Unloadable, call, check, check_epoch, wait_until

ALIVE_AT_EXIT = []

pytestmark = [pytest.mark.usefixtures("pool"), pytest.mark.timeout(90)]


def stateful(dataset, **options):
    defaults = {"num_workers": 2, "multiprocessing_context": "fork"}
    return StatefulDataLoader(dataset, 1, **defaults | options)


def death(cause):
    return pytest.raises(RuntimeError, match=rf"(?s)^DataLoader worker \(pid.*\nshmpool: .*{cause}")


def test_checkpoint_is_taken_after_sigterm_and_resumes_where_it_stopped():
    first = stateful(Numbered(40))
    batches = iter(first)
    kept = [next(batches) for _ in range(4)]
    workers = [psutil.Process(worker.pid) for worker in batches._workers]
    # Workers exit quietly on a SIGTERM from their trainer, so another process sends it.
    send = "import os, sys; [os.kill(int(pid), 15) for pid in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", send, *(str(each.pid) for each in workers)], check=True)
    wait_until(lambda: all(not w.is_running() or w.status() == "zombie" for w in workers))
    state = first.state_dict()
    with death("SIGTERM"):
        list(batches)
    resumed = stateful(Numbered(40))
    resumed.load_state_dict(state)
    check_epoch([*kept, *resumed], 40)


def test_batches_that_a_dead_worker_had_sent_are_delivered_first():
    def visit(index):
        if index == 4:
            time.sleep(0.5)
            signal.raise_signal(signal.SIGKILL)

    batches, kept = iter(stateful(Numbered(40, visit=visit), num_workers=1, prefetch_factor=8)), []
    time.sleep(1.5)
    with death("SIGKILL"):
        kept.extend(batches)
    check_epoch(kept, 4)


def test_stall_is_warned_of_with_the_workers_stack(monkeypatch, caplog):
    def read_slowly(index):
        time.sleep(3 if index == 3 else 0)

    monkeypatch.setattr("shmpool._diagnostics.failures.stalls.FIRST_WARNING", 0.5)
    batches = iter(stateful(Numbered(8, visit=read_slowly)))
    pid = batches._workers[1].pid
    with caplog.at_level(logging.WARNING, "shmpool"):
        check_epoch(batches, 8)
    assert all(words in caplog.text for words in (f"pid {pid}", "batch 3", "read_slowly"))


def test_worker_that_dies_while_it_unpickles_gives_the_cause():
    dataset = Numbered(4)
    dataset.records = [Unloadable(), bytes(MIB)]
    with pytest.raises(RuntimeError, match="not a number"):
        list(stateful(dataset, num_workers=1, multiprocessing_context="spawn"))


def test_full_pool_holds_prefetching_back():
    shmpool.enable(max_size="7MiB")
    slow = Numbered(30, 2 * MIB, lambda index: time.sleep(0.3 if index == 0 else 0))
    check_epoch(stateful(slow, num_workers=3, prefetch_factor=4), 30)


def exit_with_stubborn_workers():
    def ignore_sigterm(_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    shmpool.enable()
    ALIVE_AT_EXIT.append(
        stateful(Numbered(8), persistent_workers=True, worker_init_fn=ignore_sigterm)
    )
    check_epoch(ALIVE_AT_EXIT[0], 8)


def test_program_ends_though_its_persistent_workers_ignore_sigterm():
    assert "Traceback" not in call(exit_with_stubborn_workers, timeout=60)[1]


def be_killed():
    shmpool.enable()
    batches = iter(stateful(Numbered(8, visit=lambda index: time.sleep(100 if index else 0))))
    assert check(next(batches)) == [0]
    signal.raise_signal(signal.SIGKILL)


def test_busy_workers_leave_quietly_when_their_trainer_is_killed():
    assert "Traceback" not in call(be_killed, status=-signal.SIGKILL, timeout=45)[1]


def catch_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    shmpool.enable()
    batches = stateful(Numbered(20), persistent_workers=True)
    check_epoch(batches, 20)
    with pytest.raises(KeyboardInterrupt):
        os.killpg(0, signal.SIGINT)
        time.sleep(10)
    time.sleep(0.2)
    check_epoch(batches, 20)


def test_next_epoch_runs_after_a_caught_ctrl_c():
    assert "Traceback" not in call(catch_ctrl_c, timeout=60)[1]
