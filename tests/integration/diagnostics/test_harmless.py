"""Watching a healthy job does not touch it: no signal, no slow file, and no thread at a fork."""

import ctypes
import errno
import gc
import os
import resource
import select
import signal
import socket
import struct
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import shmpool
from failures import caught_signals, patient
from forked import FORK, Warnings, fork, in_fork, succeeded
from shmpool._base import _core
from shmpool._diagnostics.memory.private import PrivateMemory, private_bytes
from shmpool._loader.session import LoaderSession
from support import MIB, Numbered, check, check_epoch, items, loader, wait_until

LIBC = ctypes.CDLL(None, use_errno=True)

IN_OPEN = 0x20
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 22, 38
OPENING_CALLS = {"x86_64": (2, 257, 437), "aarch64": (56, 437)}  # open, openat and openat2

pytestmark = pytest.mark.usefixtures("no_pool_yet")


def receive_natively(_):
    """A recv with a time limit fails with EINTR on any signal that has a handler."""
    here, _there = socket.socketpair()
    here.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 1, 500_000))
    LIBC.recv(here.fileno(), ctypes.create_string_buffer(1), 1, 0)
    return errno.errorcode[ctypes.get_errno()]


@pytest.mark.usefixtures("early_warning")
def test_slow_native_call_is_not_interrupted_and_its_stack_is_shown():
    shmpool.enable(size="4MiB")
    with Warnings() as found:
        assert list(items(receive_natively, timeout=0)) == ["EAGAIN"]
    assert "in receive_natively\n" in found.messages[0]


def test_workers_have_no_handler_for_a_signal_that_does_not_end_them():
    [on_stock] = items(caught_signals)
    shmpool.enable(size="4MiB")
    [with_pool] = items(caught_signals)
    assert with_pool - on_stock <= {signal.SIGABRT, signal.SIGILL}


def test_native_librarys_handler_stays_in_place():
    def handler_in_worker(_):
        return LIBC.signal(signal.SIGURG, ctypes.c_void_p(0))

    def job():
        LIBC.signal.restype = ctypes.c_void_p
        handler = ctypes.cast(LIBC.getpid, ctypes.c_void_p)
        LIBC.signal(signal.SIGURG, handler)
        shmpool.enable(size="4MiB")
        assert list(items(handler_in_worker)) == [handler.value]

    in_fork(job)


class Finalized:
    """Garbage in a cycle, which notes the thread that collects it."""

    def __init__(self, threads):
        self.threads, self.cycle = threads, self

    def __del__(self):
        self.threads.add(threading.get_ident())


def descend(depth, threads):
    Finalized(threads)
    return depth and descend(depth - 1, threads)


@pytest.mark.parametrize("requests", [8, pytest.param(300, marks=pytest.mark.long)])
def test_worker_with_busy_threads_survives_requests_for_its_stack(requests):
    def churn_threads(_):
        gc.set_threshold(1)
        collectors, own = set(), {threading.get_ident()}
        while not is_enough.is_set():
            with ThreadPoolExecutor(4) as threads:
                work = lambda depth: (own.add(threading.get_ident()), descend(depth, collectors))  # noqa: E731
                list(threads.map(work, range(40)))
        return collectors - own, gc.isenabled()

    is_enough = FORK.Event()
    shmpool.enable(size="4MiB")
    batches = iter(items(churn_threads, timeout=0))
    watch = LoaderSession.of(batches).watcher.group
    wait_until(lambda: watch.member(0) is not None and watch.member(0).batch == 0)
    for _ in range(requests):
        watch.member(0).ask_for_stack()
        wait_until(lambda: watch.member(0).stack_request == 3)
        assert "in churn_threads" in watch.stacks.answer(0)
    is_enough.set()
    assert list(batches) == [(set(), True)]


def forbid_this_thread_to_open_files():
    """The kernel then ends the process at such a call, whether Python or the extension makes it."""
    if (calls := OPENING_CALLS.get(os.uname().machine)) is None:
        pytest.skip("the numbers of this processor's system calls are not listed")
    load_number, skip_unless, answer, kill, allow = 0x20, 0x15, 0x06, 0x80000000, 0x7FFF0000
    steps = [(load_number, 0, 0, 0)]
    for number in calls:
        steps += [(skip_unless, 0, 1, number), (answer, 0, 0, kill)]
    steps.append((answer, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    assert LIBC.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert LIBC.prctl(PR_SET_SECCOMP, ctypes.c_ulong(2), program) == 0


@pytest.mark.parametrize(
    ("step", "status"),
    [
        (int, 0),
        (lambda: _core.anonymous_bytes("/proc/self"), -signal.SIGSYS),
        (lambda: Path(__file__).read_bytes(), -signal.SIGSYS),
    ],
    ids=["as_it_is", "but_for_one_in_the_extension", "but_for_one_in_python"],
)
def test_loop_opens_no_file_while_it_runs(step, status):
    def job():
        shmpool.enable(size="4MiB")
        slow = patient(Numbered(100, visit=lambda _: time.sleep(0.03)))
        batches = iter(slow)
        assert check(next(batches)) == [0]
        forbid_this_thread_to_open_files()
        for index in range(1, 100):
            assert check(next(batches)) == [index]
            assert shmpool.epoch_report(slow).batches == index + 1
            step()
        os._exit(0)

    in_fork(job, status=status)


@pytest.mark.parametrize(
    ("diagnose", "expected"), [("on", {"maps", "pagemap", "schedstat"}), ("off", set())]
)
def test_workers_read_the_kernels_files_only_for_diagnosis(diagnose, expected, monkeypatch):
    def watch(_):
        """The kernel reports each opening, whether Python or the extension does it."""
        libc = ctypes.CDLL(None)
        for name, folder in ("maps", ""), ("pagemap", ""), ("schedstat", f"task/{os.getpid()}/"):
            watches[name] = libc.inotify_init1(0)
            path = f"/proc/self/{folder}{name}".encode()
            assert libc.inotify_add_watch(watches[name], path, IN_OPEN) > 0

    def grow(_):
        time.sleep(0.03)
        kept.append(b"x" * (2 * MIB))
        return {name for name, fd in watches.items() if select.select([fd], [], [], 0)[0]}

    watches, kept = {}, []
    monkeypatch.setenv("SHMPOOL_DIAGNOSE", diagnose)
    shmpool.enable(size="4MiB")
    *_, last = items(grow, 40, worker_init_fn=watch)
    assert last == expected


def test_footprint_tells_copied_pages_from_shared_ones():
    def job():
        table = bytearray(b"x") * (256 * MIB)

        def child():
            assert private_bytes(os.getpid()) < 32 * MIB
            table[: 128 * MIB : 4096] = bytes(128 * MIB // 4096)
            assert 112 * MIB < private_bytes(os.getpid()) < 176 * MIB
            sampled, steps = PrivateMemory(), 0
            while sampled.bytes is None:
                sampled.advance(0)
                steps += 1
            assert steps > 100 and 112 * MIB < sampled.bytes < 176 * MIB

        assert succeeded(fork(child))

    in_fork(job)


def count_threads():
    return len(list(Path("/proc/self/task").iterdir()))


def test_no_thread_is_alive_at_a_fork_and_it_comes_back_afterwards():
    def job():
        counts = []
        # This hook runs last, and some releases of Python count the threads only after it.
        os.register_at_fork(after_in_parent=lambda: counts.append(count_threads()))
        shmpool.enable(size="4MiB")
        _core.start_housekeeping()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DeprecationWarning)
            for _ in range(20):
                assert count_threads() == 2 and succeeded(fork(int))
            check_epoch(loader(Numbered(8), multiprocessing_context="fork"), 8)
        assert counts == [1] * 22 and caught == []
        wait_until(lambda: count_threads() == 2)

    in_fork(job)


def test_memory_goes_back_after_a_bare_fork_on_any_thread(monkeypatch):
    def job():
        shmpool.enable(size="4MiB")
        for run in (lambda action: action(), lambda action: threads.submit(action).result()):
            kept = list(loader(Numbered(32, MIB), multiprocessing_context="fork"))
            with ThreadPoolExecutor(1) as threads:
                assert run(lambda: succeeded(fork(int)))
            check_epoch(kept, 32)
            del kept
            wait_until(lambda: shmpool.stats().reserved_bytes <= 8 * MIB)

    monkeypatch.setattr("shmpool._base.pools.IDLE_SECONDS", 0.2)
    in_fork(job)


def test_worker_whose_dataset_forks_and_then_hangs_still_ends_with_its_trainer():
    def fork_and_hang(_):
        assert succeeded(fork(int))
        has_forked.set()
        time.sleep(600)

    def job():
        shmpool.enable(size="4MiB")
        batches = iter(items(fork_and_hang))
        has_forked.wait()
        os.kill(os.getpid(), signal.SIGKILL)
        return batches

    has_forked = FORK.Event()
    in_fork(job, status=-signal.SIGKILL)
