"""A worker's death is raised by the loader, and only when the batch that is awaited cannot come."""

import inspect
import io
import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import IterableDataset, _utils, dataloader, get_worker_info

import shmpool
from failures import PINNED_OR_NOT, death, patient
from forked import FORK, fork, has_ended, in_fork, signal_from_outside
from support import (
    HELPERS,
    MIB,
    Numbered,
    Unloadable,
    check,
    check_epoch,
    items,
    pattern,
    python,
    wait_until,
)

LONG = pytest.mark.long

pytestmark = [pytest.mark.usefixtures("pool"), pytest.mark.timeout(60)]


def die(_=None):
    os.kill(os.getpid(), signal.SIGKILL)


def outlive(*workers):
    """Go on working until the workers are dead, and a little longer."""
    wait_until(lambda: all(has_ended(worker.pid) for worker in workers))
    time.sleep(0.1)


@PINNED_OR_NOT
@pytest.mark.parametrize("goes_on", [False, True], ids=["stops", "goes_on"])
@pytest.mark.parametrize(
    "name", ["SIGTERM", *(pytest.param(n, marks=LONG) for n in ["SIGHUP", "SIGUSR1", "SIGUSR2"])]
)
def test_checkpoint_finishes_when_a_scheduler_signals_every_process(name, goes_on, pin):
    def job():
        number, signalled, file = signal.Signals[name], [], io.BytesIO()
        batches = iter(patient(Numbered(1000), pin_memory=pin))
        kept = [next(batches), next(batches)]
        signal.signal(number, lambda *_: signalled.append(True))
        signal_from_outside(number, -os.getpid())
        outlive(*batches._workers)
        torch.save(kept, file)
        file.seek(0)
        check_epoch(torch.load(file, weights_only=True), 2)
        assert signalled
        if goes_on:
            with death(name) as caught:
                kept.extend(batches)
            check_epoch(kept, len(kept))
            assert "ran out of memory" not in str(caught.value)

    assert in_fork(job) == ""


@PINNED_OR_NOT
def test_batches_that_a_dead_worker_had_sent_are_delivered_first(pin):
    def job():
        dataset = Numbered(100, MIB, lambda index: index == 4 and die())
        batches = iter(patient(dataset, num_workers=1, prefetch_factor=8, pin_memory=pin))
        outlive(*batches._workers)
        check_epoch([next(batches) for _ in range(4)], 4)
        for _ in range(2):
            with death("SIGKILL") as caught:
                next(batches)
            assert caught.type is RuntimeError and str(batches._workers[0].pid) in str(caught.value)

    assert in_fork(job) == ""


@PINNED_OR_NOT
def test_living_workers_earlier_batch_is_waited_for_after_a_death(pin):
    def visit(index):
        if index == 5:
            die()
        time.sleep(0.5 if index == 4 else 0)

    def job():
        kept = []
        with death("SIGKILL"):
            kept.extend(patient(Numbered(100, visit=visit), pin_memory=pin))
        check_epoch(kept, 5)

    assert in_fork(job) == ""


def test_death_of_a_worker_that_owes_nothing_does_not_end_the_epoch():
    def job():
        batches = iter(patient(Numbered(4, visit=lambda index: time.sleep(0.3 * (index == 2)))))
        kept = [next(batches), next(batches)]
        wait_until(lambda: shmpool.stats().allocations >= 6)
        time.sleep(0.1)
        os.kill(batches._workers[1].pid, signal.SIGKILL)
        outlive(batches._workers[1])
        check_epoch([*kept, *batches], 4)

    assert in_fork(job) == ""


@PINNED_OR_NOT
def test_persistent_worker_that_dies_between_epochs_fails_the_next_one(pin):
    def job():
        batches = patient(Numbered(8), persistent_workers=True, pin_memory=pin)
        check_epoch(batches, 8)
        signal_from_outside(signal.SIGUSR1, (worker := batches._iterator._workers[1]).pid)
        outlive(worker)
        with death("SIGUSR1"):
            list(batches)

    assert in_fork(job) == ""


def test_death_in_one_loader_does_not_disturb_another():
    def job():
        doomed = iter(patient(Numbered(1000)))
        os.kill(doomed._workers[0].pid, signal.SIGKILL)
        check_epoch(patient(Numbered(8, visit=lambda _: time.sleep(0.05))), 8)
        with death("SIGKILL"):
            list(doomed)

    assert in_fork(job) == ""


class Doomed(IterableDataset):
    def __iter__(self):
        for index in range(get_worker_info().id, 20, 2):
            yield (pattern(index), index) if index != 5 else die()


def test_death_in_an_iterable_dataset_is_not_taken_for_its_end():
    def job():
        kept = []
        with death("SIGKILL"):
            kept.extend(patient(Doomed()))
        check_epoch(kept, 5)

    in_fork(job)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="in_order is new in torch 2.6")
def test_death_is_raised_with_in_order_off():
    def job():
        seen = []
        with death("SIGKILL"):
            for batch in patient(Numbered(40, visit=lambda i: i == 3 and die()), in_order=False):
                seen += check(batch)
        assert 3 not in seen and len(seen) == len(set(seen))

    in_fork(job)


def test_death_is_raised_while_other_workers_wait_for_room():
    def visit(index):
        if index == 3:
            time.sleep(0.3)
            die()

    def job():
        shmpool.enable(max_size="7MiB")
        seen = []
        with death("SIGKILL"):
            for batch in patient(Numbered(100, 2 * MIB, visit), num_workers=3, prefetch_factor=4):
                seen += check(batch)
        assert seen == [0, 1, 2]

    in_fork(job)


def test_worker_that_exits_with_status_zero_is_not_blamed_on_a_signal():
    with death("status 0") as caught:
        list(items(lambda _: os._exit(0), timeout=0))
    assert not re.search("SIG[A-Z]+", str(caught.value))


@pytest.fixture
def no_polling(monkeypatch):
    """Torch looks at its workers every few seconds. Without that, only waiting on them works."""
    monkeypatch.setattr(_utils, "MP_STATUS_CHECK_INTERVAL", 1000)
    wait = inspect.unwrap(dataloader._MultiProcessingDataLoaderIter._try_get_data)
    monkeypatch.setattr(wait, "__defaults__", (1000,))


@PINNED_OR_NOT
@pytest.mark.usefixtures("no_polling")
def test_death_is_noticed_off_the_main_thread_without_polling(pin):
    def load():
        with death("SIGKILL"):
            list(items(lambda _: (time.sleep(0.2), die()), timeout=0, pin_memory=pin))

    def job():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with ThreadPoolExecutor() as threads:
            threads.submit(load).result()

    in_fork(job, seconds=15)


@pytest.mark.usefixtures("no_polling")
@pytest.mark.timeout(40)
def test_death_is_noticed_under_forkserver_without_polling():
    with death("SIGKILL"):
        list(items(die, timeout=0, multiprocessing_context="forkserver"))


@pytest.mark.usefixtures("no_polling")
def test_death_is_noticed_while_a_child_of_the_worker_lives():
    def job():
        noticed = FORK.Event()
        with death("SIGKILL"):
            list(items(lambda _: (fork(noticed.wait), die()), timeout=0))
        noticed.set()

    in_fork(job, seconds=15)


class Fatal:
    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


@pytest.mark.timeout(40)
@pytest.mark.parametrize(
    ("method", "poison", "size", "cause"),
    [
        ("spawn", Unloadable, MIB, "ValueError.*not a number"),
        pytest.param("forkserver", Unloadable, MIB, "ValueError.*not a number", marks=LONG),
        pytest.param("spawn", Unloadable, 0, "ValueError.*not a number", marks=LONG),
        pytest.param("forkserver", Unloadable, 0, "ValueError.*not a number", marks=LONG),
        pytest.param("spawn", Fatal, MIB, "SIGKILL", marks=LONG),
        pytest.param("forkserver", Fatal, MIB, "SIGKILL", marks=LONG),
    ],
)
def test_worker_that_dies_while_it_unpickles_gives_the_cause(method, poison, size, cause):
    dataset = Numbered(4)
    dataset.records = [poison(), bytes(size)]
    with pytest.raises(RuntimeError, match=cause):
        list(patient(dataset, num_workers=1, multiprocessing_context=method))


@LONG
def test_script_without_a_main_guard_and_with_a_large_dataset_ends_in_an_error(tmp_path):
    (script := tmp_path / "unguarded.py").write_text(
        "from support import loader\n"
        "list(loader(bytes(2**20), num_workers=1, timeout=0, multiprocessing_context='spawn'))\n"
    )
    _, err = python(script, env={"SHMPOOL": "1"}, status=1, timeout=40)
    assert "RuntimeError: DataLoader worker (pid" in err and "if __name__ ==" in err


@LONG
@pytest.mark.timeout(150)
def test_under_torchrun_one_rank_explains_a_death_and_the_other_finishes_its_checkpoint(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    program = HELPERS / "programs/preempted.py"
    _, err = python(
        "-m", "torch.distributed.run", *options, program, tmp_path, env={"SHMPOOL": "1"}, status=1
    )
    assert re.search(r"(?s)DataLoader worker \(pid.*shmpool: .*SIGKILL", err), err
    check_epoch(torch.load(tmp_path / "checkpoint", weights_only=True), 4)
