"""The account of a loader's epochs, for `epoch_report` and for the log."""

import os
import time
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

from ..._base import log
from ..._base.interrupts import ignoring
from ..._base.runtime import runtime
from ..activity import WorkerTotals
from . import report
from .figures import EpochReport, Figures

__all__ = ["EpochReport", "Epochs", "epoch_report", "log_if_pool_is_unused"]

_ATTRIBUTE = "_shmpool_epochs"
_SHORT_EPOCH = 1.0  # seconds; the log sums shorter ones up, until they come to
_ENOUGH_SHORT_EPOCHS = 10.0


def epoch_report(loader: object) -> EpochReport | None:
    """Return the figures of the loader's running epoch, or else of its last one.

    It is None until the loader has begun an epoch with the pool on. It reads no file and waits for
    no worker, so it may be called in every step.
    """
    # Accelerate wraps the loader that it prepares.
    for each in (loader, getattr(loader, "base_dataloader", None)):
        if (epochs := _latest.get(id(each))) is not None:
            return report.of(epochs.figures())
    return None


# By the id of the loader, which need not be hashable, and is not kept alive.
_latest: dict[int, "Epochs"] = {}
os.register_at_fork(after_in_child=_latest.clear)


class Epochs:
    """Those of one iterator. It refers neither to that nor to its workers, and outlives both."""

    def __init__(self, loader: Any) -> None:
        self._name = type(getattr(loader, "dataset", None)).__name__
        self._workers = getattr(loader, "num_workers", 0)
        self._is_persistent = getattr(loader, "persistent_workers", False)
        self.prefetched = self._workers * (getattr(loader, "prefetch_factor", None) or 2)
        self.costs: dict[int, WorkerTotals] = {}  # the latest of each worker
        self.need = 0
        self._is_logged = False
        self._has_ended = True
        self.begin()

    @staticmethod
    def attach(iterator: object, loader: object) -> "Epochs":
        """Call this as the iterator is made, which is when its first epoch begins."""
        epochs = Epochs(loader)
        setattr(iterator, _ATTRIBUTE, epochs)
        if type(loader).__weakrefoffset__:
            if id(loader) not in _latest:
                weakref.finalize(loader, _latest.pop, id(loader), None).atexit = False
            _latest[id(loader)] = epochs
        return epochs

    @staticmethod
    def of(iterator: object) -> "Epochs | None":
        return getattr(iterator, _ATTRIBUTE, None)

    def log(self) -> None:
        self._is_logged = True
        _unreported.running.add(self)
        log.at_exit(_unreported.flush, priority=1)

    def begin(self) -> None:
        self.end()
        self.costs.clear()
        self._began = self.requested_at = self._last_call = monotonic()
        self._batches, self._waited, self._until_first_batch = 0, 0.0, 0.0
        self._cpu_before, self._trainer_cores = time.process_time(), 0.0
        self._has_ended = False
        if self._is_logged:
            self.log()

    def note_start(self) -> None:
        """The loop has been inside ``iter(loader)`` until now."""
        self._last_call = monotonic()
        self._waited = self._last_call - self._began

    def next(self, stock: Callable[[Any], Any], iterator: Any) -> Any:
        began = self.requested_at = monotonic()
        try:
            batch = stock(iterator)
        except StopIteration:
            self.end()
            raise
        except BaseException:
            self._last_call = monotonic()
            self._waited += self._last_call - began
            raise
        now = self._last_call = monotonic()
        self._waited += now - began
        if self._batches == 0:
            self._until_first_batch = self._waited
        self._batches += 1
        return batch

    def end(self) -> None:
        """This may come long after an epoch was left early, so it lasted until its last call."""
        if self._has_ended:
            return
        self._trainer_cores, self._has_ended = self._cores_used(), True
        if self._is_logged:
            _unreported.running.discard(self)
            if self._batches > 0:
                _unreported.add(self.figures())

    def prefetched_bytes(self) -> int:
        """About what the running epoch has in flight."""
        costs = [] if self._has_ended else list(self.costs.copy().values())
        sent = sum(cost.uncopied_bytes + cost.copied_bytes + cost.pickled_bytes for cost in costs)
        return int(self.prefetched * sent // max(1, sum(cost.batches for cost in costs)))

    def figures(self) -> Figures:
        costs = self.costs.copy()  # the pin-memory thread may be adding to them
        seconds = max(self._last_call, self.requested_at) - self._began
        ready = min((cost.first_sample_at / 1e9 for cost in costs.values()), default=self._began)
        start = min(seconds, max(0.0, ready - self._began))
        totals = EpochReport(self._batches, seconds, self._waited, start, workers=self._workers)
        figures = Figures(self._name, totals, self._is_persistent, self.need)
        figures.until_first_batch = self._until_first_batch
        figures.trainer_cpu = seconds * self._cores_used()
        figures.add_costs(costs)
        return figures

    def _cores_used(self) -> float:
        if self._has_ended:
            return self._trainer_cores
        return (time.process_time() - self._cpu_before) / max(monotonic() - self._began, 1e-6)


class _Unreported(dict[tuple[str, int], Figures]):
    """The log's short epochs, by the dataset's name and the number of workers."""

    def __init__(self) -> None:
        self.running: set[Epochs] = set()

    def forget(self) -> None:
        self.clear()
        self.running.clear()

    def add(self, figures: Figures) -> None:
        key = figures.name, figures.totals.workers
        if figures.totals.seconds < _SHORT_EPOCH:
            figures = self[key] = figures + self[key] if key in self else figures
            if figures.totals.seconds < _ENOUGH_SHORT_EPOCHS:
                return
            del self[key]
        _write(figures)

    def flush(self) -> None:
        for epochs in list(self.running):
            epochs.end()
        while self:
            _write(self.pop(next(iter(self))))


def _write(figures: Figures) -> None:
    log.info(report.text(report.of(figures), figures.name, figures.epochs))


def log_if_pool_is_unused() -> None:
    """For a process that has run a loader without workers. A launcher or a helper stays silent."""
    with ignoring(ValueError, OSError):
        pools = filter(None, (runtime.batch_pool, runtime.sharing_pool))
        if runtime.settings().log and not any(pool.stats().allocations for pool in pools):
            log.info(
                "the pool was never used: a loader with num_workers=0 has nothing to send, and"
                " no other tensor was shared"
            )


_unreported = _Unreported()
os.register_at_fork(after_in_child=_unreported.forget)
