"""A wait for a batch is never silent for long, and the warning does not end it."""

import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import DataLoader

import shmpool
from failures import (
    PINNED_OR_NOT,
    Gate,
    SlowToUnpickle,
    caught_signals,
    hold_the_gil_after_the_first,
    once_warned,
    patient,
)
from forked import Warnings, in_fork
from shmpool._diagnostics.failures import stalls
from support import MIB, Numbered, check, check_epoch, items, wait_until

pytestmark = pytest.mark.usefixtures("no_pool_yet")


def take_the_inherited_lock(lock):
    with lock:
        pass


def spin():
    while True:
        pass


def first_warning_about(stall, at_most=10, **options):
    """Worker 1 stalls in batch 3. It is killed once the warning has come."""
    shmpool.enable(size="4MiB")
    batches = iter(patient(Numbered(8, visit=lambda index: index == 3 and stall()), **options))
    check_epoch([next(batches) for _ in range(3)], 3)
    pid = batches._workers[1].pid
    kill = lambda: os.kill(pid, signal.SIGKILL)  # noqa: E731
    with once_warned(kill, at_most=at_most) as messages, pytest.raises(RuntimeError):
        next(batches)
    assert (
        messages
        and re.search(rf"pid {pid}\b", messages[0])
        and re.search(r"batch 3\b", messages[0])
    )
    return messages[0]


def deadlock(**options):
    lock = threading.Lock()
    with lock:
        warning = first_warning_about(lambda: take_the_inherited_lock(lock), **options)
    assert "take_the_inherited_lock" in warning and "__getitem__" in warning


@PINNED_OR_NOT
@pytest.mark.usefixtures("early_warning")
def test_deadlocked_worker_is_named_with_its_batch_and_its_stack(pin):
    deadlock(pin_memory=pin)


@pytest.mark.usefixtures("early_warning")
def test_warning_lists_the_threads_that_the_fork_left_behind():
    with ThreadPoolExecutor(1, "fsspecIO") as threads:
        threads.submit(int).result()
        warning = first_warning_about(lambda: threads.submit(int).result())
    assert re.search("leaves behind: [^.]*fsspecIO.*'forkserver'", warning)


@pytest.mark.long
def test_deadlocked_worker_is_named_within_a_minute():
    deadlock(at_most=60)


@pytest.mark.usefixtures("early_warning")
def test_warning_comes_before_a_long_time_out_and_off_the_main_thread():
    errors = []

    def load():
        try:
            deadlock(timeout=20)
        except BaseException as error:
            errors.append(error)

    (thread := threading.Thread(target=load)).start()
    thread.join()
    assert errors == []


@pytest.mark.usefixtures("early_warning")
@pytest.mark.parametrize(
    ("stall", "words"),
    [
        (spin, r"(?s)(?=.*is using CPU)(?=.*\bspin\b)"),
        (lambda: hold_the_gil_after_the_first(1), "Native code holds the GIL"),
        (lambda: signal.raise_signal(signal.SIGSTOP), "stopped"),
    ],
    ids=["spinning", "holding_the_gil", "stopped"],
)
def test_warning_says_what_the_worker_is_doing(stall, words):
    assert re.search(words, first_warning_about(stall))


@pytest.mark.usefixtures("early_warning")
def test_slow_batch_is_warned_of_ever_more_rarely_and_then_arrives(tmp_path):
    shmpool.enable(size="4MiB")
    gate = Gate(tmp_path / "open")
    batches = iter(patient(Numbered(8, visit=gate.wait_at_the_gate)))
    with once_warned(gate.path.touch, count=2, at_least=3) as messages:
        check_epoch(batches, 8)
    # At a steady rate there would be ten.
    assert 2 <= len(messages) <= 6 and all("wait_at_the_gate" in each for each in messages)


def test_batch_that_another_worker_sends_meanwhile_does_not_put_the_warning_off(
    tmp_path, monkeypatch
):
    def explain(*arguments):
        looks.append(arguments)
        other.path.touch()
        wait_until(lambda: len(looks) > 1 or batches._data_queue.qsize())
        return original(*arguments)

    looks, original = [], stalls.explain
    monkeypatch.setattr(stalls, "FIRST_WARNING", 0.3)
    monkeypatch.setattr(stalls, "explain", explain)
    shmpool.enable(size="4MiB")
    gates = stuck, other = Gate(tmp_path / "stuck"), Gate(tmp_path / "other")
    batches = iter(patient(Numbered(2, visit=lambda index: gates[index].wait_at_the_gate(0))))
    with once_warned(stuck.path.touch) as messages:
        check_epoch(batches, 2)
    assert len(looks) == len(messages) > 0 and "worker 0" in messages[0]


@pytest.mark.skipif(not hasattr(DataLoader([]), "in_order"), reason="this torch has no in_order")
@pytest.mark.usefixtures("early_warning")
def test_stuck_worker_is_named_while_another_keeps_an_unordered_loader_going(tmp_path):
    shmpool.enable(size="4MiB")
    gate = Gate(tmp_path / "open")
    dataset = Numbered(10**6, visit=lambda index: gate.wait_at_the_gate(index) or time.sleep(0.01))
    with once_warned(gate.path.touch) as messages:
        assert any(check(batch) == [0] for batch in patient(dataset, in_order=False))
    assert messages and re.search("worker 0 .* owes batch 0", messages[0])


@pytest.mark.usefixtures("early_warning")
def test_worker_that_stalls_in_its_init_function_is_named(tmp_path):
    shmpool.enable(size="4MiB")
    gate = Gate(tmp_path / "open")
    batches = iter(patient(Numbered(8), worker_init_fn=gate.wait_at_the_gate))
    with once_warned(gate.path.touch) as messages:
        check_epoch(batches, 8)
    assert messages and f"pid {batches._workers[0].pid}" in messages[0]
    assert "wait_at_the_gate" in messages[0]


@pytest.mark.usefixtures("early_warning")
@pytest.mark.long
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_worker_in_a_new_interpreter_survives_warnings_as_it_starts_and_shows_its_stack(
    method, tmp_path
):
    shmpool.enable(size="4MiB")
    gate = Gate(tmp_path / "open")
    options = {"sampler": [1, 0], "num_workers": 1, "multiprocessing_context": method}
    batches = iter(patient(Numbered(2, visit=gate.wait_at_the_gate), **options))
    assert check(next(batches)) == [1]
    with once_warned(gate.path.touch, at_most=30) as messages:
        assert check(next(batches)) == [0]
    assert messages and "batch 1" in messages[0] and "wait_at_the_gate" in messages[0]


@pytest.mark.usefixtures("early_warning")
@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.long)])
def test_worker_that_stalls_while_it_reads_a_large_dataset_is_named(method, tmp_path):
    shmpool.enable(size="4MiB")
    dataset, gate = Numbered(4), SlowToUnpickle(tmp_path / "open")
    dataset.records = [gate, bytes(MIB)]  # more than a pipe takes, so start() blocks
    at_the_gate = []

    def open_after_two_more_warnings():
        try:
            wait_until((tmp_path / "reached").exists)
            for _ in range(2):  # the first may have been begun earlier
                messages.clear()
                wait_until(lambda: messages)
            at_the_gate.extend(messages)
        finally:
            gate.path.touch()

    with once_warned(open_after_two_more_warnings) as messages:
        check_epoch(patient(dataset, num_workers=1, multiprocessing_context=method), 4)
    assert re.search("worker 0 .*has not finished starting", at_the_gate[0])
    assert method == "forkserver" or "wait_at_the_gate" in at_the_gate[0]


@PINNED_OR_NOT
def test_long_step_and_steady_waiting_are_no_stall(pin, monkeypatch):
    monkeypatch.setattr("shmpool._diagnostics.failures.stalls.FIRST_WARNING", 1)
    shmpool.enable(size="4MiB")
    steady = Numbered(24, visit=lambda _: time.sleep(0.05))
    with Warnings() as warnings:
        for batch in patient(steady, num_workers=1, pin_memory=pin):
            time.sleep(1.2 if check(batch) == [0] else 0)
    assert warnings.messages == []


@pytest.mark.usefixtures("early_warning")
def test_with_diagnosis_off_a_stall_is_silent(monkeypatch):
    def job():
        shmpool.enable(size="4MiB")
        with Warnings() as warnings:
            check_epoch(patient(Numbered(4, visit=lambda index: time.sleep(1.5 * (index == 1)))), 4)
        assert warnings.messages == []

    monkeypatch.setenv("SHMPOOL_DIAGNOSE", "off")
    assert in_fork(job) == ""


def test_with_diagnosis_off_workers_get_no_more_handlers_and_dump_no_stack(monkeypatch):
    def job():
        for number in (signal.SIGABRT, signal.SIGILL):  # The test runner has handlers for these.
            signal.signal(number, signal.SIG_DFL)
        [in_worker], in_trainer = items(caught_signals), caught_signals()
        shmpool.enable(size="4MiB")
        assert list(items(caught_signals)) == [in_worker - {signal.SIGTERM}]
        assert caught_signals() - {signal.SIGCHLD} == in_trainer - {signal.SIGCHLD}
        with pytest.raises(RuntimeError, match=r"^DataLoader worker \(pid") as caught:
            list(items(lambda _: os.abort()))
        assert __file__ not in str(caught.value)

    monkeypatch.setenv("SHMPOOL_DIAGNOSE", "off")
    assert in_fork(job) == ""
