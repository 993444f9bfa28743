"""Everything that shmpool keeps for one running loader, and the wait for its next result."""

import contextlib
import functools
import math
import multiprocessing
import os
import queue
import time
import weakref
from collections.abc import Callable
from typing import Any

from .. import _core, _errors
from .._config import Settings
from .._diagnostics import deaths, stalls
from .._diagnostics.epochs import EpochLog
from .._diagnostics.pressure import Pressure
from .._diagnostics.stalls import Debt
from .._diagnostics.watch import Watch
from .._runtime import runtime
from . import records
from .inbox import TICK, Inbox
from .room import Room
from .route import DoneEvent, Route

_ATTRIBUTE = "_shmpool_link"


class Iterators(weakref.WeakKeyDictionary[Any, bool]):
    """This process's loader iterators that have workers, and whether each is to use the pool."""

    def alive(self) -> list[Any]:
        """Safe while other threads add more."""
        return [each for reference in self.keyrefs() if (each := reference()) is not None]


class Link:
    """Nothing in it refers to the iterator strongly, whose deletion is what ends the workers."""

    def __init__(self, iterator: Any, pool: _core.Pool, settings: Settings, with_state: bool):
        self.watch = Watch(pool, settings.diagnose)
        self._channel: _core.Block | None = pool.open_channel()
        reader = records.Reader()
        self.route = Route(
            pool=pool,
            settings=settings,
            trainer=pool.this_process(),
            channel=pool.owner_of(self._channel),
            writer=reader.writer,
            done=DoneEvent(iterator._workers_done_event._flag),
            stacks=self.watch.stacks,
            unread=iterator._worker_result_queue._sem,
            with_state=with_state,
        )
        self.room = Room(self.watch, settings, iterator)
        self.inbox = Inbox(reader, self.route, self.room)
        self._pressure = Pressure(self.watch) if settings.diagnose else None
        self._log = EpochLog(self.watch, iterator._dataset) if settings.log else None
        self._pid = os.getpid()
        self._results = 0
        self._has_begun = False
        self._waiting_since = self._next_warning = math.inf
        if self._log is not None:
            self.inbox.on_cost = self._log.note_cost
            self._log.begin(time.monotonic())
        iterator._worker_result_queue = self.inbox
        iterator._workers_done_event = self.route.done
        setattr(iterator, _ATTRIBUTE, self)

    @staticmethod
    def of(iterator: object) -> "Link | None":
        return getattr(iterator, _ATTRIBUTE, None)

    def begin_epoch(self) -> None:
        if self._has_begun:
            self.inbox.resume(self.watch.workers)
            if self._log is not None:
                self._log.begin(time.monotonic())
        self._has_begun = True
        self._begin_waiting()

    def end_epoch(self) -> None:
        if self._log is not None and self._pid == os.getpid():
            self._log.end()

    def close(self) -> None:
        """Drop the unread batches now: later loaders' workers may have inherited the channel."""
        if self._channel is not None and self._pid == os.getpid():
            self._channel = None
            for pool in filter(None, (self.route.pool, runtime.sharing_pool)):
                with _errors.ignoring(RuntimeError, OSError):
                    pool.discard_messages(self.route.channel)

    def next(self, stock: Callable[[Any], Any], iterator: Any) -> Any:
        began = self._begin_waiting()
        if self._log is None:
            return stock(iterator)
        self._log.note_request(began)
        try:
            batch = stock(iterator)
        except StopIteration:
            self._log.end()
            raise
        self._log.note_batch(began, time.monotonic())
        return batch

    def wait(self, iterator: Any, timeout: float) -> tuple[bool, Any]:
        """A death is raised here and nowhere else, and only if the awaited batch cannot come."""
        now = time.monotonic()
        deadline, dead_since = now + timeout, math.inf
        while True:
            if self._pressure is not None:
                self._pressure.check(now, is_warm=self._results > 3 * len(self.watch.workers))
            # All that a dead worker sent has been delivered if the channel was empty after that.
            was_drained = self.inbox.found_empty_at > dead_since
            try:
                result = iterator._data_queue.get(timeout=min(TICK, max(0, deadline - now)))
            except queue.Empty:
                now = time.monotonic()
            else:
                self._results += 1
                return True, result
            debts = self._debts(iterator)
            dead = [debt for debt in debts if not self.watch.workers[debt.worker_id].is_alive()]
            if dead:
                dead_since = min(dead_since, now)
                if was_drained or not (iterator._pin_memory or self.inbox.has_records()):
                    worker = self.watch.workers[dead[0].worker_id]
                    raise self.death(dead[0].worker_id, worker.pid, worker.exitcode)
            if (cause := self.inbox.pin_error) is not None:
                raise RuntimeError(
                    "Pin memory thread exited unexpectedly\nshmpool: the pin-memory thread died of"
                    f" {cause!r}; its traceback is above."
                ) from cause
            explain = functools.partial(stalls.explain, self.watch, debts)
            if now >= deadline and not dead:
                if iterator._timeout <= 0:
                    return False, None
                raise _error(f"DataLoader timed out after {iterator._timeout} seconds", explain)
            if now >= self._next_warning and not dead:
                since = self._waiting_since
                self._next_warning = since + stalls.warn(now - since, explain)

    def watching_start(
        self, worker_id: int, find_pid: Callable[[], int | None]
    ) -> contextlib.AbstractContextManager[None]:
        """A fork never waits, and is safer without another thread."""
        method = self.watch.workers[worker_id]._start_method or multiprocessing.get_start_method()  # type: ignore[attr-defined]
        if method == "fork" or not self.route.settings.diagnose:
            return contextlib.nullcontext()
        return stalls.watching_start(self.watch, worker_id, find_pid)

    def death(self, worker_id: int, pid: int | None, code: int | None) -> RuntimeError:
        words = deaths.torchs_words(pid, code)
        return _error(words, lambda: deaths.explain(self.watch, worker_id, pid, code))

    def _begin_waiting(self) -> float:
        now = self._waiting_since = time.monotonic()
        self._next_warning = (
            now + stalls.FIRST_WARNING if self.route.settings.diagnose else math.inf
        )
        return now

    def _debts(self, iterator: Any) -> list[Debt]:
        if resuming := sorted(self.inbox.yet_to_resume.copy()):
            return [Debt(worker_id, None) for worker_id in resuming]
        tasks = getattr(iterator, "_task_info", {})
        debts = [Debt(task[0], index) for index, task in tasks.items() if len(task) == 1]
        debts = [debt for debt in debts if iterator._workers_status[debt.worker_id]]
        if not debts:  # torchdata's workers also answer when they have started
            return [Debt(worker_id, None) for worker_id in self.watch.workers]
        return debts[:1] if getattr(iterator, "_in_order", True) else debts


def _error(words: str, explain: Callable[[], str]) -> RuntimeError:
    """A failing diagnosis must not hide the failure that it is about."""
    with _errors.ignoring(Exception):
        words += f"\nshmpool: {explain()}"
    return RuntimeError(words)
