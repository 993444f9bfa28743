"""The timeline of ``SHMPOOL_TRACE``, as events of Chrome's trace format.

The trainer writes all of it, from what comes with each batch. Events wait in memory, and the loop's
thread writes them a few times a second, so the trace needs no thread of its own.
"""

import collections
import itertools
import os
import threading
from time import monotonic
from typing import Any

from ..._base import _core, config, log
from ..._base.interrupts import ignoring
from ..._base.runtime import runtime
from ..activity import Timeline
from .rate_limit import RateLimit
from .trace_file import TraceFile

_WRITE_INTERVAL = 0.25  # seconds
_POOL_INTERVAL = 0.04
_PARTS = "dataset", "collate", "waiting for room", "sending"  # as in a Timeline
_LOOP = -1  # in the place of a worker's id
_PID = 1  # the tracks are not real threads, so they and their process have made-up numbers


class _Trace:
    """This process's. Any thread may add to it, and so may a finalizer that interrupts a write."""

    def __init__(self, path: str) -> None:
        self.file = TraceFile(path)
        self.pending = collections.deque[dict[str, Any]]()
        self.write_due = self.pool_due = 0.0
        self.running: set[str] = set()  # the labels of the epochs that are running
        self._tracks: dict[tuple[str, int], int] = {}
        self._numbers = itertools.count(_PID + 1)
        self._is_writing = threading.Lock()
        self._name("process_name", _PID, log.process_name())

    def track(self, label: str, worker_id: int) -> int:
        if (label, worker_id) not in self._tracks:
            number = self._tracks[label, worker_id] = next(self._numbers)
            who = "loop" if worker_id == _LOOP else f"worker {worker_id}"
            self._name("thread_name", number, f"{who} ({label})")
        return self._tracks[label, worker_id]

    def write(self) -> None:
        self.write_due = monotonic() + _WRITE_INTERVAL
        if self.pending and self._is_writing.acquire(blocking=False):
            try:
                taken = [self.pending.popleft() for _ in range(len(self.pending))]
                self.file.append(taken)
            finally:
                self._is_writing.release()

    def _name(self, kind: str, track: int, name: str) -> None:
        event = {"ph": "M", "pid": _PID, "tid": track, "name": kind, "args": {"name": name}}
        self.file.headers.append(event)
        self.pending.append(event)


class EpochTrace:
    """The tracks of one epoch. Times are those of time.monotonic()."""

    def __init__(self, trace: _Trace, name: str, workers: int, began: float) -> None:
        self._trace, self._began, self.limit = trace, began, RateLimit()
        # Epochs take the same tracks one after another, and other tracks if they run at once.
        self._label, number = name, 1
        while self._label in trace.running:
            number += 1
            self._label = f"{name} #{number}"
        trace.running.add(self._label)
        self._loop, *self._workers = (trace.track(self._label, i) for i in range(_LOOP, workers))
        self._starting = set(range(workers))

    def add_span(self, name: str, began: float, ended: float, **details: object) -> None:
        """To the loop's track. Where it would be called often, ask `limit` first."""
        self.limit.count(ended)
        self._add(self._loop, name, began * 1e9, ended * 1e9, details)

    def add_batch(self, worker_id: int, timeline: Timeline, first_sample_at: int) -> None:
        if worker_id >= len(self._workers):
            return
        track, (batch, began, times, slowest_ns, index) = self._workers[worker_id], timeline
        if worker_id in self._starting:
            self._starting.discard(worker_id)
            self._add(track, "start", self._began * 1e9, first_sample_at, {})
        details: dict[str, object] = {"batch": batch}
        if slowest_ns:
            details["slowest_sample_ms"] = round(slowest_ns / 1e6, 3)
            details |= {} if index is None else {"slowest_sample": index}
        for name, took in zip(_PARTS, times, strict=True):
            if took:
                self._add(track, name, began, began + took, details)
                began, details = began + took, {"batch": batch}

    def do_chores(self, now: float, pool: _core.Pool | None) -> float:
        """Returns when they are next due."""
        trace = self._trace
        if now >= trace.pool_due:
            trace.pool_due = now + _POOL_INTERVAL
            if pool is not None:
                with ignoring(OSError):
                    event = {"ph": "C", "pid": _PID, "name": "pool", "ts": int(now * 1e6)}
                    used = round(pool.stats().used_bytes / 2**20, 3)
                    trace.pending.append(event | {"args": {"used MiB": used}})
        if now >= trace.write_due:
            trace.write()
        return min(trace.pool_due, trace.write_due)

    def end(self) -> None:
        self._trace.running.discard(self._label)
        if self._workers or monotonic() >= self._trace.write_due:
            self._trace.write()

    def _add(self, track: int, name: str, began_ns: float, ended_ns: float, args: object) -> None:
        start, end = int(began_ns) // 1000, int(ended_ns) // 1000
        event = {"ph": "X", "pid": _PID, "tid": track, "name": name, "args": args}
        self._trace.pending.append(event | {"ts": start, "dur": end - start})


_traces: dict[str, _Trace] = {}  # by path


def path() -> str | None:
    """Where the trace is to go, if one is wanted."""
    settings = runtime.choice.settings
    return config.trace_path() if settings is None else settings.trace


def begin_epoch(path: str, name: str, workers: int, began: float) -> EpochTrace | None:
    """Returns None if the file cannot be written."""
    trace = _traces.get(path) or _traces.setdefault(path, _Trace(path))
    return EpochTrace(trace, name, workers, began) if trace.file.descriptor else None


def flush() -> None:
    for trace in list(_traces.values()):
        trace.write()


def _forget_traces() -> None:
    for trace in _traces.values():
        trace.file.descriptor = None
    _traces.clear()


os.register_at_fork(after_in_child=_forget_traces)
