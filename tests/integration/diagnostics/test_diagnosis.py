"""Each failure keeps torch's type and first words, and names its cause after them."""

import ctypes
import logging
import mmap
import os
import random
import re
import signal
import tempfile
import threading
import time

import psutil
import pytest

import shmpool
from forked import FORK
from machines import GIB
from shmpool._diagnostics.failures import deaths
from support import MIB, Numbered, call, check, check_epoch, items, loader, small_shm, wait_until

TORCHS_WORDS = r"DataLoader worker \(pid.* (is killed by signal|exited unexpectedly)"

pytestmark = pytest.mark.usefixtures("no_pool_yet")


def failure_of(make, words=TORCHS_WORDS, **options):
    shmpool.enable(size="4MiB")
    with pytest.raises(RuntimeError, match=f"^{words}") as caught:
        list(items(make, 4, **options))
    assert caught.type is RuntimeError and str(caught.value).count("\nshmpool: ") == 1
    return str(caught.value)


def kill_myself(_=None):
    os.kill(os.getpid(), signal.SIGKILL)


def read_address_zero(_):
    ctypes.string_at(0)


def abort(_):
    os.abort()


def read_a_truncated_file(_):
    with tempfile.TemporaryFile() as file:
        file.truncate(4096)
        mapped = mmap.mmap(file.fileno(), 4096)
        file.truncate(0)
        return mapped[0]


@pytest.mark.parametrize(
    ("crash", "method", "meaning"),
    [
        (read_address_zero, "fork", "segmentation fault is usually"),
        pytest.param(
            read_address_zero, "forkserver", "segmentation fault is usually", marks=pytest.mark.long
        ),
        (abort, "spawn", "failed an assertion"),
        (read_a_truncated_file, "fork", r"truncated.*\n/dev/shm has .* in use of"),
    ],
)
def test_crash_gives_the_workers_stack_and_the_signals_meaning(crash, method, meaning):
    message = failure_of(crash, multiprocessing_context=method, timeout=0)
    assert re.search(meaning, message) and f" in {crash.__name__}\n" in message


def test_exit_status_is_not_blamed_on_memory():
    assert "exited with status 3; no signal or OOM killer" in failure_of(lambda _: os._exit(3))


def test_bare_kill_is_not_blamed_on_memory_or_on_older_oom_kills(machine):
    machine.join(2)
    machine.group(GIB, charged=0, kills=4)
    machine.host(64 * GIB, 60 * GIB, kills=9)
    message = failure_of(kill_myself)
    assert "cause is unknown" in message and "OOM killer is ruled out" in message
    assert "--memory" not in message


@pytest.mark.parametrize(
    ("version", "limit", "free", "largest"),
    [(1, 8 * GIB, 7 * GIB, "the workers. Lower num_workers"), (2, 8 * GIB, GIB, "other processes")],
)
def test_oom_kill_gives_the_figures_and_a_fitting_remedy(machine, version, limit, free, largest):
    def get_killed(_):
        machine.group(limit, charged=limit - free, kills=3)
        kill_myself()

    machine.join(version)
    machine.group(limit, charged=0, kills=2)
    message = failure_of(get_killed)
    assert "cgroup's oom_kill count rose by 1" in message and "limit is 8 GiB" in message
    assert re.search(r"pool has 4 MiB.*the trainer \d.*surviving worker", message)
    assert f"belongs to {largest}" in message


def test_oom_kill_with_no_limit_uses_the_hosts_count(machine):
    message = failure_of(lambda _: (machine.host(64 * GIB, 60 * GIB, kills=1), kill_myself()))
    assert "machine's oom_kill count rose by 1" in message and "64 GiB" in message


def test_failing_diagnosis_leaves_torchs_error_as_it_was(monkeypatch):
    monkeypatch.setattr(deaths, "explain", lambda *_: os.stat("/no/such/file"))
    shmpool.enable()
    with pytest.raises(RuntimeError, match=f"^{TORCHS_WORDS}") as caught:
        list(items(kill_myself))
    assert "shmpool" not in str(caught.value)


def test_one_warning_comes_before_the_limit_and_page_cache_causes_none(machine, caplog):
    def load_for_a_while():
        slow = Numbered(10, visit=lambda _: time.sleep(0.1))
        check_epoch(loader(slow, multiprocessing_context="fork"), 10)
        return [
            record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING
        ]

    machine.join(2)
    machine.group(8 * GIB, charged=8 * GIB, cache=GIB)
    shmpool.enable()
    assert load_for_a_while() == []
    machine.group(8 * GIB, charged=8 * GIB, cache=GIB // 2)
    wait_until(load_for_a_while)  # a busy machine looks at its headroom less often
    [warning] = load_for_a_while()
    assert "7.5 GiB of the cgroup's memory limit of 8 GiB" in warning
    assert re.search(r"the trainer has grown by \d.* 2 worker.*the pool by \d", warning)


def spin():
    while True:
        pass


@pytest.mark.parametrize(
    ("stall", "activity"),
    [(spin, "It is using CPU"), (lambda: time.sleep(600), "It is not using CPU: it is asleep")],
)
def test_time_out_names_the_worker_its_batch_and_what_it_is_doing(stall, activity):
    shmpool.enable(size="4MiB")
    has_stalled = FORK.Event()
    batches = iter(
        items(lambda index: index == 3 and (has_stalled.set(), stall()), 4, num_workers=2)
    )
    assert [next(batches) for _ in range(3)] == [False] * 3
    wait_until(has_stalled.is_set)
    batches._timeout = 0.2  # only now, so that a slow start cannot be what times out
    with pytest.raises(RuntimeError, match=r"^DataLoader timed out after 0\.2 seconds") as caught:
        next(batches)
    message = str(caught.value)
    batches._workers[1].kill()
    pid = re.search(r"worker 1 \(pid (\d+)\) owes batch 3\. ", message)[1]
    assert activity in message and "0 B in use of 4 MiB" in message
    assert message.endswith(f"py-spy dump --pid {pid}")


def kill_workers_at_random(rounds):
    shmpool.enable()
    chance, errors = random.Random(0), 0
    for _ in range(rounds):
        # The long text makes a message that stock would write in several pieces.
        batches = iter(
            items(lambda i: (Numbered(1)[i], "x" * 200_000), 10**6, num_workers=2, timeout=0)
        )
        victim = chance.choice(batches._workers).pid
        killer = threading.Timer(chance.uniform(0, 0.03), os.kill, (victim, signal.SIGKILL))
        try:
            killer.start()
            for (row, index), _ in batches:
                check((row[None], row.new_tensor([index])))
        except RuntimeError as error:
            errors += bool(re.match(TORCHS_WORDS, str(error)))
        del batches
    print(errors, shmpool.stats().live_blocks <= 1)


@pytest.mark.parametrize("rounds", [25, pytest.param(200, marks=pytest.mark.long)])
def test_killing_a_worker_at_any_moment_gives_an_error_and_never_a_hang(rounds):
    assert call(kill_workers_at_random, rounds)[0] == f"{rounds} True\n"


def kill_whole_tree():
    shmpool.enable(size="1GiB", directory="/dev/shm")
    batches = iter(loader(Numbered(1000, MIB), multiprocessing_context="fork"))
    assert check(next(batches)) and psutil.disk_usage("/dev/shm").used > GIB
    for process in [*psutil.Process().children(), psutil.Process()]:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        process.kill()


def test_killing_the_whole_tree_leaves_no_file_and_no_memory():
    small_shm()
    look = "ls -A /dev/shm; df --output=used /dev/shm"
    script = f'mount -t tmpfs shm /dev/shm; "$@"; echo $?; sleep 2; {look}'
    out, _ = call(kill_whole_tree, within=["unshare", "-rm", "bash", "-c", script, "-"])
    # Intel's OpenMP runtime leaves a page for each process, with or without shmpool.
    status, *files, _, used_kib = out.split()
    assert status == "137" and all(name.startswith("__KMP") for name in files)
    assert int(used_kib) == 4 * len(files)
