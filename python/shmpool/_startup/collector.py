"""Keeping a new worker's cycle collector away from the objects that the worker starts with.

In a fork it would run the finalizers of the trainer's garbage, and copy every page that it visits.
So those objects are frozen: they still go when nothing refers to them, but it never looks at them.
"""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator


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
def paused_for_loading(freezes_it: bool) -> Iterator[None]:
    """While a worker unpickles its dataset, all of which stays alive, collections are wasted.

    Only a dataset without finalizers may be frozen too, which spares the first collection after.
    """
    was_on = gc.isenabled()
    gc.disable()
    gc.freeze()
    try:
        yield
    finally:
        if freezes_it:
            gc.freeze()
        if was_on:
            gc.enable()
