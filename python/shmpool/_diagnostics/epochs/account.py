"""The loop's side of a loader's epochs, for `epoch_report`, the log and the trace."""

import dataclasses
import math
import os
import time
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

from ..._base import _core, log
from ..._base.runtime import runtime
from ..activity import WorkerTotals
from . import advice, epoch_log, trace
from .figures import EpochReport, Figures

__all__ = ["EpochReport", "Epochs", "epoch_report"]

_SHORTEST_SAMPLER_SPAN = 0.001  # seconds, for the trace

# By the id of the loader, which need not be hashable, and is not kept alive.
_latest: dict[int, "Epochs"] = {}
_running: set["Epochs"] = set()  # those that are logged or traced, and must be ended at exit
os.register_at_fork(after_in_child=_latest.clear)
os.register_at_fork(after_in_child=_running.clear)


def epoch_report(loader: object) -> EpochReport | None:
    """Return the figures of the loader's running epoch, or else of its last one.

    It is None until the loader has begun an epoch with the pool on. It reads no file and waits for
    no worker, so it may be called in every step.
    """
    # Accelerate wraps the loader that it prepares.
    for each in (loader, getattr(loader, "base_dataloader", None)):
        if (epochs := _latest.get(id(each))) is not None:
            figures = epochs.figures()
            return dataclasses.replace(figures.report, advice=advice.for_epoch(figures))
    return None


class Epochs:
    """Those of one iterator. It refers neither to that nor to its workers, and outlives both."""

    def __init__(self, iterator: object, loader: Any, began: float) -> None:
        """Make it with the iterator, which is when the first epoch begins."""
        kind = type(getattr(loader, "dataset", None))
        self._name = kind.__name__
        # This layer does not import torch.
        self._is_stream = any(each.__name__ == "IterableDataset" for each in kind.__mro__)
        self._workers = getattr(loader, "num_workers", 0)
        self._is_persistent = getattr(loader, "persistent_workers", False)
        self._latest_values: dict[int, tuple[Any, ...]] = {}  # of the totals of each worker
        # A loader that a dataset runs in a worker is part of that dataset's time.
        self._is_logged = not runtime.in_worker and runtime.wants_log()
        self._trace_path = None if runtime.in_worker else trace.path()
        self._trace: trace.EpochTrace | None = None
        self.pool: Callable[[], _core.Pool | None] = lambda: None  # a weak reference
        self._count, self._has_ended = 0, True
        self.begin(began)
        if self._workers == 0 and self in _running:
            # Nothing else tells of an epoch without workers that is left early.
            weakref.finalize(iterator, self.end).atexit = False
            if self._is_logged:
                log.at_exit(epoch_log.say_if_pool_is_unused, priority=1)
        if type(loader).__weakrefoffset__:
            if id(loader) not in _latest:
                weakref.finalize(loader, _latest.pop, id(loader), None).atexit = False
            _latest[id(loader)] = self

    def begin(self, now: float) -> None:
        self.end()
        self._latest_values.clear()
        self._began = self.requested_at = self._last_call = now
        self._count += 1
        self._batches = 0
        self._waited = self._sampler = self._receiving = 0.0
        self._first_batch = self._first_wait = 0.0
        self._cpu_before, self._trainer_cores = time.process_time(), 0.0
        self._report_due = now + epoch_log.FIRST_RUNNING_REPORT if self._is_logged else math.inf
        self._is_in_iter, self._has_ended = True, False
        self._chores_due = now
        if self._trace_path is not None:
            self._trace = trace.begin_epoch(self._trace_path, self._name, self._workers, now)
        if self._is_logged or self._trace is not None:
            _running.add(self)
            log.at_exit(_end_all, priority=2)

    def note_sampler(self, began: float) -> None:
        """The sampler has been running from then until now."""
        now = monotonic()
        self._sampler += now - began
        if self._is_in_iter:  # drawing indices is the last thing that iter(loader) does
            self._last_call, self._waited = now, now - self._began
        if now - began > _SHORTEST_SAMPLER_SPAN and self._trace is not None:
            self._trace.add_span("sampler", began, now)

    def note_arrival(self, worker_id: int, figures: Any, seconds: float) -> None:
        """The pin-memory thread calls this, if there is one."""
        self._latest_values[worker_id] = figures
        self._receiving += seconds
        if self._trace is not None and (totals := WorkerTotals(*figures)).timeline is not None:
            self._trace.add_batch(worker_id, totals.timeline, totals.first_sample_at)

    @property
    def worker_totals(self) -> dict[int, WorkerTotals]:
        return {worker: WorkerTotals(*each) for worker, each in self._latest_values.copy().items()}

    def next(self, stock: Callable[[Any], Any], iterator: Any) -> Any:
        began = self.requested_at = monotonic()
        if began >= self._chores_due:
            self._do_chores(began)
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
            self._first_batch, self._first_wait = self._waited, self._waited - self._sampler
        if self._trace is not None and now >= self._trace.limit.due:
            self._trace.add_span("waiting for data", began, now, batch=self._batches)
        self._batches += 1
        return batch

    def end(self) -> None:
        """This may come long after an epoch was left early, so it lasted until its last call."""
        if self._has_ended:
            return
        self._trainer_cores, self._has_ended = self._cores_used(), True
        self._report_due = math.inf
        if self in _running:  # it is not, in a forked child
            _running.discard(self)
            if self._trace is not None:
                self._trace.end()
            if self._is_logged and self._batches > 0:
                epoch_log.add(self.figures())

    def figures(self) -> Figures:
        totals = self.worker_totals
        seconds = max(self._last_call, self.requested_at) - self._began
        ready = min((each.first_sample_at / 1e9 for each in totals.values()), default=self._began)
        report = EpochReport(
            batches=self._batches,
            seconds=seconds,
            waited_seconds=self._waited,
            start_seconds=min(seconds, max(0.0, ready - self._began)),
            workers=self._workers,
            sampler_seconds=min(self._sampler, self._waited),
            first_batch_seconds=self._first_batch,
        )
        need = pool.need if (pool := self.pool()) else 0
        figures = Figures(report, self._name, self._is_persistent, self._is_stream, need)
        figures.first_wait_seconds, figures.receiving_seconds = self._first_wait, self._receiving
        figures.trainer_cpu_seconds = seconds * self._cores_used()
        if totals:
            figures.add_workers(totals)
        if self._count == 1:  # the later epochs of an iterator have persistent workers
            start = max(0.0, report.start_seconds - (self._first_batch - self._first_wait))
            figures.startup_seconds = min(self._first_wait, start + figures.warmup_seconds)
        return figures

    def _do_chores(self, now: float) -> None:
        """These come before the fetch, so that an interrupt in them loses no batch."""
        if self._is_in_iter and self._trace is not None:
            self._trace.add_span("iter(loader)", self._began, self._last_call)
        self._is_in_iter = False
        if now >= self._report_due and self._batches > 0:
            self._report_due = now + (now - self._began)
            epoch_log.write(self.figures(), is_running=True)
        trace_due = math.inf if self._trace is None else self._trace.do_chores(now, self.pool())
        self._chores_due = min(self._report_due, trace_due)

    def _cores_used(self) -> float:
        if self._has_ended:
            return self._trainer_cores
        return (time.process_time() - self._cpu_before) / max(monotonic() - self._began, 1e-6)


def _end_all() -> None:
    for epochs in list(_running):
        epochs.end()
    epoch_log.flush()
    trace.flush()
