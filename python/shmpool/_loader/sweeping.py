"""Giving back the pages that a forked worker copies when it writes reference counts.

The mechanism is in csrc/sweep. This hands a loader's shared copy down to its workers, and to no
other process, so that the copy's memory goes when they do.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator

from .._base import _core
from .._base.interrupts import is_interrupt
from .._base.runtime import runtime
from .._diagnostics.epochs.meter import WorkerMeter

# A loader's shared copy, the reason why it cannot have one, or None if it needs none.
Offer = _core.SharedCopy | str | None


class _Forks(threading.local):
    offer: Offer = None  # for this thread's next fork
    inherited: Offer = None


_forks = _Forks()
_starting = weakref.WeakKeyDictionary[object, Offer]()  # the loaders with more workers to start


def _make_offer(workers: int) -> Offer:
    if workers < 2:
        return None
    if "t" in sys.abiflags:
        return "this build of Python is free-threaded"
    allocator = os.environ.get("PYTHONMALLOC", "")
    if allocator.startswith(("malloc", "mimalloc")):
        return f"PYTHONMALLOC is {allocator}"
    if not _core.follows_regions():
        return "another library has replaced Python's allocator"
    try:
        return _core.SharedCopy.for_workers(workers)
    except OSError as error:
        if is_interrupt(error):
            raise
        return str(error)


@contextlib.contextmanager
def forking_a_worker(loader: object, worker_id: int, workers: int) -> Iterator[None]:
    """The trainer keeps a loader's shared copy only until the last worker has started."""
    _forks.offer = _starting.pop(loader, None) or _make_offer(workers)
    try:
        yield
        if worker_id + 1 < workers:
            _starting[loader] = _forks.offer
    finally:
        _forks.offer = None


class Sweeps:
    """Those of one worker. Make it before the program's worker_init_fn runs."""

    latest: "Sweeps | None" = None  # of this process

    def __init__(self, meter: WorkerMeter, log: Callable[[str], None]) -> None:
        self._meter, self._log = meter, log
        self.sweeper: _core.Sweeper | None = None
        self.obstacle: str | None = None  # what last kept this worker from sweeping
        self._counted = 0
        Sweeps.latest = self
        offer, _forks.inherited = _forks.inherited, None
        if isinstance(offer, str):
            self._note(offer)
        elif offer is not None:
            try:
                self.sweeper = _core.Sweeper(offer, runtime.headroom())
            except OSError as error:
                if is_interrupt(error):
                    raise
                self._note(str(error))

    def between_batches(self, idle: int) -> None:
        if (sweeper := self.sweeper) is None:
            return
        if (obstacle := sweeper.between_batches(idle)) not in (None, self.obstacle):
            self._note(str(obstacle))
        if (total := sweeper.given_back) != self._counted:
            self._meter.given_back += total - self._counted
            self._counted = total

    def _note(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self._log(f"Workers may keep the pages of the dataset that they copy: {obstacle}.")


def _after_fork_in_child() -> None:
    _forks.offer, _forks.inherited = None, _forks.offer
    _starting.clear()
    if Sweeps.latest is not None:  # a worker's own fork does not sweep, nor keep the copy
        Sweeps.latest.sweeper = None
        Sweeps.latest = None


os.register_at_fork(after_in_child=_after_fork_in_child)
