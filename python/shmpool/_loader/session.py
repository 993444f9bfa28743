"""Everything that shmpool keeps for one running loader, and the wait for its next result."""

import math
import os
import queue
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from .._base import _core
from .._base.config import Settings
from .._base.interrupts import ignoring
from .._base.runtime import runtime
from .._diagnostics.epochs import trace
from .._diagnostics.epochs.account import Epochs
from .._diagnostics.failures import deaths, stalls
from .._diagnostics.failures.memory_warnings import MemoryWarnings
from .._diagnostics.failures.samples import IndexQueue
from .._diagnostics.failures.stalls import AwaitedBatch
from .._diagnostics.failures.workers import WorkerGroup
from .._startup import start_errors
from .._startup.arguments import Readers
from .._startup.snapshot import Series
from . import protocol, registry
from .backpressure import Backpressure
from .receiver import TICK, BatchReceiver
from .worker_config import DoneEvent, WorkerConfig


class LoaderSession:
    """Nothing in it refers to the iterator strongly, whose deletion is what ends the workers."""

    def __init__(self, iterator: Any, pool: _core.Pool, settings: Settings, with_state: bool):
        self._epochs = Epochs.of(iterator) or Epochs(iterator, None, time.monotonic())
        self._iterator = weakref.ref(iterator)
        self.group = WorkerGroup(
            pool, settings.diagnose, self._epochs, _pids_of_all_workers, iterator._dataset
        )
        self._channel: _core.Block | None = pool.open_channel()
        reader = protocol.Reader()
        self.config = WorkerConfig(
            pool=pool,
            settings=settings,
            workers=iterator._num_workers,
            trainer=pool.this_process(),
            number=self.group.number,
            channel=pool.owner_of(self._channel),
            writer=reader.writer,
            longest_pickle=reader.longest_pickle(self._epochs.prefetched),
            done=DoneEvent(iterator._workers_done_event._flag),
            stacks=self.group.stacks,
            unread=iterator._worker_result_queue._sem,
            with_state=with_state,
        )
        self.backpressure = Backpressure(self.group, settings, iterator)
        self.receiver = BatchReceiver(reader, self.config, self.backpressure, self._epochs)
        self._memory_warnings = MemoryWarnings(self.group) if settings.diagnose else None
        self._pid = os.getpid()
        self._results = 0
        self.readers = Readers()
        self.snapshots: Series | None = None  # of the dataset, while workers are being started
        self._stalls = stalls.Watch(self.group)
        iterator._worker_result_queue = self.receiver
        iterator._workers_done_event = self.config.done
        setattr(iterator, registry.SESSION, self)

    @staticmethod
    def of(iterator: object) -> "LoaderSession | None":
        return getattr(iterator, registry.SESSION, None)

    def begin_epoch(self) -> None:
        if self.group.tasks:
            self.receiver.resume(self.group.workers)
            self._epochs.begin(time.monotonic())
            self._stalls = stalls.Watch(self.group)
        else:
            self._remember_tasks(self._iterator())

    def end_epoch(self) -> None:
        if self._pid == os.getpid():
            self._epochs.end()

    def wait_for_starts(self) -> None:
        """Before torch gives the workers their last seconds, of which a start must take none."""
        while self._pid == os.getpid() and (starting := self._still_starting()):
            time.sleep(0.005)
            if self.config.settings.diagnose and (now := time.monotonic()) >= self._stalls.due:
                self._stalls.look(now, [AwaitedBatch(each, None) for each in starting])

    def close(self) -> None:
        """Drop the unread batches now: later loaders' workers may have inherited the channel."""
        if self._channel is not None and self._pid == os.getpid():
            self._channel = None
            for pool in filter(None, (self.config.pool, runtime.sharing_pool)):
                with ignoring(OSError):
                    pool.discard_messages(self.config.channel)

    def wait(self, iterator: Any, timeout: float) -> tuple[bool, Any]:
        """A death is raised here and nowhere else, and only if the awaited batch cannot come."""
        now = time.monotonic()
        deadline, dead_since = now + timeout, math.inf
        while True:
            if self._memory_warnings is not None and now >= self._memory_warnings.due:
                self._memory_warnings.check(
                    now, is_warm=self._results > 3 * len(self.group.workers)
                )
            if now >= self._stalls.due and self.config.settings.diagnose:
                self._stalls.look(now, self._awaited(iterator))
            # All that a dead worker sent has been delivered if the channel was empty after that.
            was_drained = self.receiver.found_empty_at > dead_since
            try:
                result = iterator._data_queue.get(timeout=min(TICK, max(0, deadline - now)))
            except queue.Empty:
                now = time.monotonic()
            else:
                self._results += 1
                return True, result
            trace.flush()  # a job that hangs here will be killed
            all_awaited = self._awaited(iterator)
            dead = [
                awaited
                for awaited in all_awaited
                if not self.group.workers[awaited.worker_id].is_alive()
            ]
            if dead:
                dead_since = min(dead_since, now)
                if was_drained or not (iterator._pin_memory or self.receiver.has_records()):
                    worker_id, owed = dead[0]
                    worker = self.group.workers[worker_id]
                    raise self.death(worker_id, worker.pid, worker.exitcode, owed)
            if (cause := self.receiver.pin_error) is not None:
                raise RuntimeError(
                    "Pin memory thread exited unexpectedly\nshmpool: the pin-memory thread died of"
                    f" {cause!r}; its traceback is above."
                ) from cause
            if iterator._timeout > 0 and self._still_starting():
                deadline = now + timeout
            if now >= deadline and not dead:
                if iterator._timeout <= 0:
                    return False, None
                words = f"DataLoader timed out after {iterator._timeout} seconds"
                raise _error(words, stalls.explain, self.group, all_awaited)

    def death(
        self, worker_id: int, pid: int | None, code: int | None, owed: int | None = None
    ) -> RuntimeError:
        return _error(deaths.torchs_words(pid, code), self._explain_death, worker_id, code, owed)

    def _explain_death(self, worker_id: int, code: int | None, owed: int | None) -> str:
        words = deaths.explain(self.group, worker_id, code, owed)
        if code == 1 and self.group.is_new_interpreter(worker_id):
            words += start_errors.cure(words, self.group.has_begun(worker_id))
        return words

    def _still_starting(self) -> list[int]:
        return [each for each in self.readers.unfinished() if self.group.workers[each].is_alive()]

    def _remember_tasks(self, iterator: Any) -> None:
        queues = iterator._index_queues
        has_indices = not isinstance(iterator._dataset, IterableDataset)
        most = self._epochs.prefetched // len(queues) + 1 if has_indices else 0
        kinds = iterator._auto_collation, self.config.with_state
        self.group.tasks = [IndexQueue(each, most, *kinds) for each in queues]
        queues[:] = self.group.tasks

    def _awaited(self, iterator: Any) -> list[AwaitedBatch]:
        if resuming := sorted(self.receiver.yet_to_resume.copy()):
            return [AwaitedBatch(worker_id, None) for worker_id in resuming]
        tasks = getattr(iterator, "_task_info", {})
        all_awaited = [
            AwaitedBatch(task[0], index) for index, task in tasks.items() if len(task) == 1
        ]
        all_awaited = [
            awaited for awaited in all_awaited if iterator._workers_status[awaited.worker_id]
        ]
        if not all_awaited:  # torchdata's workers also answer when they have started
            return [AwaitedBatch(worker_id, None) for worker_id in self.group.workers]
        return all_awaited[:1] if getattr(iterator, "_in_order", True) else all_awaited


def _pids_of_all_workers() -> list[int]:
    groups = [session.group for session in registry.sessions()]
    return [group.pid(worker_id) for group in groups for worker_id in list(group.workers)]


def _error(words: str, explain: Callable[..., str], *arguments: object) -> RuntimeError:
    """A diagnosis that cannot read its figures must not hide the failure that it is about."""
    with ignoring(OSError):
        words += f"\nshmpool: {explain(*arguments)}"
    return RuntimeError(words)
