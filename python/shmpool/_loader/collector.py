"""Keeping a new worker's cycle collector away from the objects that the worker starts with.

In a fork it would run the finalizers of the trainer's garbage, and copy every page that it visits.
So those objects are frozen: they still go when nothing refers to them, but it never looks at them.
"""

import atexit
import contextlib
import gc
import io
import os
import threading
from collections.abc import Iterator
from multiprocessing import forkserver
from typing import Any

_PIPES = ("multiprocessing.connection", "multiprocessing.resource_tracker")
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.FileIO)


class _Pause:
    """The collector is off while threads fork workers, or it could run before a worker freezes."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._threads: list[int] = []
        self._was_on = False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        thread = threading.get_ident()
        try:
            with self._lock:
                self._was_on |= gc.isenabled()
                self._threads.append(thread)
                gc.disable()
            yield
        finally:
            with self._lock:
                with contextlib.suppress(ValueError):  # after an interrupt above
                    self._threads.remove(thread)
                if not self._threads:
                    self._resume()

    def end_in_child(self) -> None:
        if threading.get_ident() in self._threads:
            gc.freeze()
        self._lock, self._threads = threading.RLock(), []
        self._resume()

    def _resume(self) -> None:
        if self._was_on:
            gc.enable()
        self._was_on = False


forking_a_worker = _Pause()
os.register_at_fork(after_in_child=forking_a_worker.end_in_child)


@contextlib.contextmanager
def paused_for_loading() -> Iterator[None]:
    """While a worker unpickles its dataset, all of which stays alive, collections are wasted."""
    if forkserver.get_inherited_fds() is None:  # a fork server's child ends with no collection
        atexit.register(_thaw_for_finalizers)
    was_on = gc.isenabled()
    gc.disable()
    gc.freeze()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _thaw_for_finalizers() -> None:
    """Let a spawned worker's last collections close its files and run its finalizers, if any.

    Otherwise they would only take torch apart, which costs a third as much as importing it.
    """
    gc.unfreeze()
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    if all(_can_be_left(each) for each in objects if type(each) in kinds):
        gc.freeze()


def _can_be_left(value: Any) -> bool:
    """Whether it is one of the pipes and standard streams that every worker has."""
    if type(value) not in _FILES:
        return type(value).__module__ in _PIPES
    with contextlib.suppress(AttributeError, ValueError):  # it has no name, or has been detached
        return value.name in ("<stdout>", "<stderr>") or value.mode in ("r", "rb")
    return False
