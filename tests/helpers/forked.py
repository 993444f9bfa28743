"""Jobs that may hang, be killed or damage their process, run in a fork; and ways to watch one."""

import contextlib
import gc
import logging
import multiprocessing
import os
import selectors
import signal
import stat
import sys
import time
import traceback
from pathlib import Path

import psutil
import pytest
import torch

FORK = multiprocessing.get_context("fork")


def in_fork(function, *arguments, status=0, seconds=30):
    """Call `function` in a process group of its own, and return all that the group printed.

    This is `support.call` without the cost of a new interpreter. It returns once every process of
    the job has ended, and fails if one is left after `seconds`.
    """
    reader, writer = os.pipe()

    def job():
        os.setsid()
        gc.freeze()  # The test runner's garbage owns descriptors that the job may reuse.
        torch.set_num_threads(1)  # OpenMP hangs in a fork of a process that has used it.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        sys.stdout = sys.stderr = os.fdopen(writer, "w", buffering=1)
        sys.unraisablehook = sys.__unraisablehook__
        function(*arguments)

    process, output = FORK.Process(target=job), b""
    process.start()
    os.close(writer)
    deadline = time.monotonic() + seconds
    try:
        with selectors.DefaultSelector() as selector:
            selector.register(reader, selectors.EVENT_READ)
            while True:
                if not selector.select(deadline - time.monotonic()):
                    pytest.fail(f"The job did not end.\n{output.decode(errors='replace')}")
                if not (more := os.read(reader, 65536)):
                    break
                output += more
        process.join(seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        os.close(reader)
    text = output.decode(errors="replace")
    assert process.exitcode == status, f"{process.exitcode}\n{text}"
    return text


def fork(function):
    """Call `function` in a bare `os.fork`, as a library's helper would run. Return the pid."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        function()
        status = 0
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(status)


def succeeded(pid):
    return os.waitpid(pid, 0)[1] == 0


def signal_from_outside(number, pid):
    """Torch's workers exit quietly on a SIGTERM from their trainer, so another process sends it."""
    has_forked = FORK.Semaphore(0)

    def send():
        os.setpgid(0, 0)
        has_forked.acquire()  # An interrupt inside the caller's fork handlers would be swallowed.
        os.kill(pid, number)

    sender = fork(send)
    has_forked.release()
    assert succeeded(sender)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def shared_bytes():
    """The memory behind this process's unlinked files, by the kernel's count and not shmpool's."""
    sizes = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            file = path.stat()
            in_memory = os.readlink(path).startswith(("/memfd:", "/dev/shm/"))
            if in_memory and stat.S_ISREG(file.st_mode):
                sizes[file.st_dev, file.st_ino] = 512 * file.st_blocks
    return sum(sizes.values())


class Warnings(logging.Handler):
    """Collects what the `shmpool` logger warns of, inside a `with` statement."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())

    def containing(self, words):
        return [message for message in self.messages if words in message]

    def __enter__(self):
        logging.getLogger("shmpool").addHandler(self)
        return self

    def __exit__(self, *_):
        logging.getLogger("shmpool").removeHandler(self)
