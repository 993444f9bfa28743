"""Workers that stall or die, and ways to wait for what is said about them."""

import contextlib
import ctypes
import re
import threading
import time
from pathlib import Path

import pytest

from forked import Warnings
from support import (
    loader,
)

PINNED_OR_NOT = pytest.mark.parametrize(
    "pin", [False, True], ids=["unpinned", "pinned"], indirect=True
)


def death(cause):
    return pytest.raises(RuntimeError, match=rf"(?s)^DataLoader worker \(pid.*\nshmpool: .*{cause}")


def patient(dataset, batch_size=1, **options):
    return loader(
        dataset, batch_size, **{"timeout": 0, "multiprocessing_context": "fork"} | options
    )


@contextlib.contextmanager
def once_warned(action, count=1, at_least=0, at_most=10):
    """Collect stall warnings, and call `action` on another thread when `count` have come."""

    def watch():
        start = time.monotonic()
        time.sleep(at_least)
        while len(warnings.messages) < count and time.monotonic() < start + at_most:
            time.sleep(0.01)
        action()

    with Warnings() as warnings:
        (watcher := threading.Thread(target=watch)).start()
        try:
            yield warnings.messages
        finally:
            watcher.join()


class Gate:
    """Makes a worker wait in one batch, or as it starts, until a file exists."""

    def __init__(self, path):
        self.path = path

    def wait_at_the_gate(self, index):
        while index == 0 and not self.path.exists():
            time.sleep(0.01)


class SlowToUnpickle(Gate):
    def __setstate__(self, state):
        vars(self).update(state)
        self.path.with_name("reached").touch()
        self.wait_at_the_gate(0)


def caught_signals(_=None):
    mask = int(re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text())[1], 16)
    # The C library keeps 32 and 33 for its threads.
    return {number for number in range(1, 65) if mask >> number - 1 & 1} - {32, 33}


def hold_the_gil_after_the_first(index):
    """Deadlock in native code that has not released the GIL, so that no Python thread can run."""
    library, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
    for _ in range(2 if index else 0):
        library.pthread_mutex_lock(mutex)
