"""Everything that shmpool keeps for one running loader, and the wait for its next result."""

import math
import os
import queue
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from .. import _core, _errors
from .._config import Settings
from .._diagnostics import deaths, stalls
from .._diagnostics.epochs import Epochs
from .._diagnostics.pressure import Pressure
from .._diagnostics.samples import Tasks
from .._diagnostics.stalls import Debt
from .._diagnostics.watch import Watch
from .._runtime import runtime
from . import records, start_errors
from .arguments import Readers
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
        self._epochs = Epochs.of(iterator) or Epochs.attach(iterator, None)
        self._iterator = weakref.ref(iterator)
        self.watch = Watch(pool, settings.diagnose, self._epochs)
        self._channel: _core.Block | None = pool.open_channel()
        reader = records.Reader()
        self.route = Route(
            pool=pool,
            settings=settings,
            trainer=pool.this_process(),
            number=self.watch.number,
            channel=pool.owner_of(self._channel),
            writer=reader.writer,
            longest_pickle=reader.longest_pickle(self._epochs.prefetched),
            done=DoneEvent(iterator._workers_done_event._flag),
            stacks=self.watch.stacks,
            unread=iterator._worker_result_queue._sem,
            with_state=with_state,
        )
        self.room = Room(self.watch, settings, iterator)
        self.inbox = Inbox(reader, self.route, self.room)
        self.inbox.on_cost = self._epochs.costs.__setitem__
        self._pressure = Pressure(self.watch) if settings.diagnose else None
        self._pid = os.getpid()
        self._results = 0
        self.readers = Readers()
        self._warned = 0.0, 0.0  # when that wait began, and how long it lasts until the next time
        if settings.log:
            self._epochs.log()
        iterator._worker_result_queue = self.inbox
        iterator._workers_done_event = self.route.done
        setattr(iterator, _ATTRIBUTE, self)

    @staticmethod
    def of(iterator: object) -> "Link | None":
        return getattr(iterator, _ATTRIBUTE, None)

    def begin_epoch(self) -> None:
        if self.watch.tasks:
            self.inbox.resume(self.watch.workers)
            self._epochs.begin()
        else:
            self._remember_tasks(self._iterator())

    def end_epoch(self) -> None:
        if self._pid == os.getpid():
            self._epochs.end()

    def wait_for_starts(self) -> None:
        """Before torch gives the workers their last seconds, of which a start must take none."""
        began = time.monotonic()
        while self._pid == os.getpid() and (starting := self._still_starting()):
            time.sleep(0.005)
            self._warn_if_stalled(began, time.monotonic(), [Debt(each, None) for each in starting])

    def close(self) -> None:
        """Drop the unread batches now: later loaders' workers may have inherited the channel."""
        if self._channel is not None and self._pid == os.getpid():
            self._channel = None
            for pool in filter(None, (self.route.pool, runtime.sharing_pool)):
                with _errors.ignoring(OSError):
                    pool.discard_messages(self.route.channel)

    def wait(self, iterator: Any, timeout: float) -> tuple[bool, Any]:
        """A death is raised here and nowhere else, and only if the awaited batch cannot come."""
        now = time.monotonic()
        deadline, dead_since = now + timeout, math.inf
        while True:
            if self._pressure is not None and now >= self._pressure.due:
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
                    worker_id, owed = dead[0]
                    worker = self.watch.workers[worker_id]
                    raise self.death(worker_id, worker.pid, worker.exitcode, owed)
            if (cause := self.inbox.pin_error) is not None:
                raise RuntimeError(
                    "Pin memory thread exited unexpectedly\nshmpool: the pin-memory thread died of"
                    f" {cause!r}; its traceback is above."
                ) from cause
            if iterator._timeout > 0 and self._still_starting():
                deadline = now + timeout
            if now >= deadline and not dead and iterator._timeout > 0:
                words = f"DataLoader timed out after {iterator._timeout} seconds"
                raise _error(words, stalls.explain, self.watch, debts)
            if not dead:
                self._warn_if_stalled(self._epochs.requested_at, now, debts)
                if now >= deadline:
                    return False, None

    def death(
        self, worker_id: int, pid: int | None, code: int | None, owed: int | None = None
    ) -> RuntimeError:
        return _error(deaths.torchs_words(pid, code), self._explain_death, worker_id, code, owed)

    def _explain_death(self, worker_id: int, code: int | None, owed: int | None) -> str:
        words = deaths.explain(self.watch, worker_id, code, owed)
        if code == 1 and self.watch.is_new_interpreter(worker_id):
            words += start_errors.cure(words, self.watch.has_begun(worker_id))
        return words

    def _still_starting(self) -> list[int]:
        return [each for each in self.readers.unfinished() if self.watch.workers[each].is_alive()]

    def _remember_tasks(self, iterator: Any) -> None:
        queues, epochs = iterator._index_queues, self._epochs
        has_indices = not isinstance(iterator._dataset, IterableDataset)
        most = epochs.prefetched // len(queues) + 1 if has_indices else 0
        kinds = iterator._auto_collation, self.route.with_state
        self.watch.tasks = [Tasks(each, most, *kinds, epochs.note_start) for each in queues]
        queues[:] = self.watch.tasks

    def _warn_if_stalled(self, since: float, now: float, debts: list[Debt]) -> None:
        due = self._warned[1] if self._warned[0] == since else stalls.FIRST_WARNING
        if now - since >= due and self.route.settings.diagnose:
            self._warned = since, 3 * (now - since)
            with _errors.ignoring(OSError):
                stalls.warn(now - since, stalls.explain(self.watch, debts))

    def _debts(self, iterator: Any) -> list[Debt]:
        if resuming := sorted(self.inbox.yet_to_resume.copy()):
            return [Debt(worker_id, None) for worker_id in resuming]
        tasks = getattr(iterator, "_task_info", {})
        debts = [Debt(task[0], index) for index, task in tasks.items() if len(task) == 1]
        debts = [debt for debt in debts if iterator._workers_status[debt.worker_id]]
        if not debts:  # torchdata's workers also answer when they have started
            return [Debt(worker_id, None) for worker_id in self.watch.workers]
        return debts[:1] if getattr(iterator, "_in_order", True) else debts


def _error(words: str, explain: Callable[..., str], *arguments: object) -> RuntimeError:
    """A diagnosis that cannot read its figures must not hide the failure that it is about."""
    with _errors.ignoring(OSError):
        words += f"\nshmpool: {explain(*arguments)}"
    return RuntimeError(words)
