"""However a job ends or is interrupted, no process hangs and none is left behind."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import shmpool
from failures import PINNED_OR_NOT, death, hold_the_gil_after_the_first, patient
from forked import FORK, in_fork, signal_from_outside
from support import MIB, Numbered, call, check, check_epoch, items, loader

LONG = pytest.mark.long
ALIVE_AT_EXIT = []

pytestmark = pytest.mark.usefixtures("pool")


def ignore_sigterm(_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def handle_sigterm(_):
    signal.signal(signal.SIGTERM, lambda *_: None)


def sleep_after_the_first(index):
    time.sleep(100 if index else 0)


def exit_with_stubborn_workers(method="fork", visit=None, **options):
    shmpool.enable(size="4MiB")
    options |= {"persistent_workers": True, "multiprocessing_context": method, "num_workers": 1}
    for init in (ignore_sigterm, handle_sigterm):
        ALIVE_AT_EXIT.append(patient(Numbered(8, visit=visit), worker_init_fn=init, **options))
        assert check(next(iter(ALIVE_AT_EXIT[-1]))) == [0]


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(each, marks=LONG) for each in ["spawn", "forkserver"])]
)
def test_program_ends_though_its_persistent_workers_ignore_sigterm(method):
    assert call(exit_with_stubborn_workers, method, timeout=40) == ("", "")


@PINNED_OR_NOT
def test_rank_ends_though_its_persistent_workers_ignore_sigterm(pin):
    assert in_fork(lambda: exit_with_stubborn_workers(pin_memory=pin), seconds=20) == ""


@LONG
@pytest.mark.parametrize("visit", [sleep_after_the_first, hold_the_gil_after_the_first])
def test_rank_ends_though_its_stuck_workers_ignore_sigterm(visit):
    in_fork(exit_with_stubborn_workers, "fork", visit, seconds=40)


STATES = {
    "idle": lambda: (Numbered(100), {}),
    "asleep_in_the_dataset": lambda: (Numbered(100, visit=sleep_after_the_first), {}),
    "holding_the_gil": lambda: (Numbered(100, visit=hold_the_gil_after_the_first), {}),
    "ignoring_sigterm": lambda: (
        Numbered(100, visit=sleep_after_the_first),
        {"worker_init_fn": ignore_sigterm},
    ),
    "waiting_for_room": lambda: (Numbered(100, 2 * MIB), {"prefetch_factor": 8}),
    "sending": lambda: (Numbered(10**6, 64), {"prefetch_factor": 5000}),
}


def be_killed(method, states, number=signal.SIGKILL):
    shmpool.enable(max_size="8MiB")
    multiprocessing.set_forkserver_preload(["support"])
    running = []
    for state in states:
        dataset, options = STATES[state]()
        running.append(
            iter(patient(dataset, num_workers=1, multiprocessing_context=method, **options))
        )
        assert check(next(running[-1])) == [0]
    time.sleep(0.1)
    os.kill(os.getpid(), number)


@pytest.mark.parametrize("state", STATES)
def test_workers_leave_quietly_when_their_trainer_is_killed(state):
    output = in_fork(be_killed, "fork", [state], status=-signal.SIGKILL, seconds=15)
    assert "Traceback" not in output and "Error" not in output


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda each: each.name)
def test_workers_that_inherited_each_others_channels_all_leave(number):
    states = ["asleep_in_the_dataset", "idle", "asleep_in_the_dataset"]
    assert in_fork(be_killed, "fork", states, number, status=-number, seconds=15) == ""


@pytest.mark.parametrize(
    ("method", "states"),
    [
        ("forkserver", ["asleep_in_the_dataset"]),
        pytest.param("forkserver", ["idle", "waiting_for_room"], marks=LONG),
        pytest.param("forkserver", ["holding_the_gil", "ignoring_sigterm", "sending"], marks=LONG),
        pytest.param("spawn", ["idle", "holding_the_gil", "waiting_for_room"], marks=LONG),
    ],
    ids=str,
)
def test_workers_in_new_interpreters_leave_quietly_when_their_trainer_is_killed(method, states):
    # The call returns only when no process has the job's stdout open.
    _, err = call(be_killed, method, states, status=-signal.SIGKILL, timeout=45)
    assert "Traceback" not in err and "Error" not in err


class KillsTheTrainerWhenUnpickled:
    def __init__(self, seconds):
        self.trainer, self.seconds = os.getpid(), seconds

    def __setstate__(self, state):
        os.kill(state["trainer"], signal.SIGKILL)
        time.sleep(state["seconds"])


def be_killed_while_a_worker_starts(method, seconds):
    shmpool.enable(size="4MiB")
    dataset = Numbered(4)
    dataset.records = [KillsTheTrainerWhenUnpickled(seconds), bytes(MIB)]
    next(iter(patient(dataset, num_workers=1, multiprocessing_context=method)))


@pytest.mark.parametrize("seconds", [100, 0.5], ids=["stuck", "slow"])
@pytest.mark.parametrize(
    ("method", "diagnose"), [("spawn", "on"), pytest.param("forkserver", "off", marks=LONG)]
)
def test_worker_that_is_reading_its_dataset_leaves_quietly_when_its_trainer_is_killed(
    method, diagnose, seconds
):
    options = {"env": {"SHMPOOL_DIAGNOSE": diagnose}, "status": -signal.SIGKILL, "timeout": 45}
    _, err = call(be_killed_while_a_worker_starts, method, seconds, **options)
    assert "Traceback" not in err and "Error" not in err


def test_workers_outlive_the_thread_that_started_them():
    batches = loader(Numbered(8), persistent_workers=True, multiprocessing_context="fork")
    with ThreadPoolExecutor() as threads:
        threads.submit(check_epoch, batches, 8).result()
    time.sleep(0.3)
    check_epoch(batches, 8)


def press_ctrl_c():
    """A terminal signals the whole process group."""
    with pytest.raises(KeyboardInterrupt):
        os.killpg(0, signal.SIGINT)
        time.sleep(10)
    time.sleep(0.1)


@PINNED_OR_NOT
@pytest.mark.parametrize("workers", ["idle", "busy"])
@pytest.mark.parametrize(
    "persistent", [True, pytest.param(False, marks=LONG)], ids=["persistent", "new_workers"]
)
def test_next_epoch_runs_after_a_caught_ctrl_c(persistent, workers, pin):
    def job():
        interrupted = FORK.RawValue("b", workers == "idle")

        def visit(index):
            while index > 1 and not interrupted.value:
                time.sleep(0.01)

        batches = patient(Numbered(20, visit=visit), persistent_workers=persistent, pin_memory=pin)
        epoch = iter(batches)
        kept = [next(epoch), next(epoch)]
        press_ctrl_c()
        interrupted.value = True
        check_epoch(batches, 20)
        check_epoch(kept, 2)

    assert in_fork(job) == ""


@PINNED_OR_NOT
def test_going_on_with_the_same_iterator_after_ctrl_c_names_the_interrupt(pin):
    def job():
        batches = iter(patient(Numbered(100), pin_memory=pin))
        kept = [next(batches), next(batches)]
        press_ctrl_c()
        with death("SIGINT") as caught:
            kept.extend(batches)
        check_epoch(kept, len(kept))
        assert "called exit" not in str(caught.value)

    assert in_fork(job) == ""


@pytest.mark.parametrize("persistent", [False, True])
def test_uncaught_ctrl_c_ends_a_job_that_waits_for_a_batch_with_one_traceback(persistent):
    def interrupt_everyone(index):
        if index:
            time.sleep(0.2)
            signal_from_outside(signal.SIGINT, -os.getpgid(0))
            time.sleep(100)

    def job():
        list(items(interrupt_everyone, 2, timeout=0, persistent_workers=persistent))

    output = in_fork(job, status=1)
    assert output.count("Traceback") == 1 and output.endswith("KeyboardInterrupt\n")
