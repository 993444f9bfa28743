"""Everything that shmpool keeps for one running loader, and the wait for its next result."""

import functools
import math
import os
import queue
import signal
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from .._base import _core
from .._base.activity import Awaited
from .._base.config import Settings
from .._base.interrupts import ignoring
from .._base.runtime import runtime
from .._startup.arguments import Readers
from .._startup.snapshot import Series
from . import protocol, registry, watchers
from .backpressure import Backpressure
from .receiver import TICK, BatchReceiver
from .tasks import TaskQueue
from .watchers import LoaderWatcher
from .worker_config import DoneEvent, WorkerConfig


class LoaderSession:
    """Nothing in it refers to the iterator strongly, whose deletion is what ends the workers."""

    def __init__(self, iterator: Any, pool: _core.Pool, settings: Settings, with_state: bool):
        self._channel: _core.Block | None = pool.open_channel()
        reader, prefetch_factor = protocol.Reader(), getattr(iterator, "_prefetch_factor", 2)
        self.config = WorkerConfig(
            pool=pool,
            settings=settings,
            workers=iterator._num_workers,
            prefetch_factor=prefetch_factor,
            trainer=pool.this_process(),
            number=int.from_bytes(os.urandom(7), "little") + 1,
            channel=pool.owner_of(self._channel),
            writer=reader.writer,
            longest_pickle=reader.longest_pickle(iterator._num_workers * prefetch_factor),
            done=DoneEvent(iterator._workers_done_event._flag),
            unread=iterator._worker_result_queue._sem,
            with_state=with_state,
        )
        self.watcher: LoaderWatcher = getattr(iterator, watchers.ATTRIBUTE)
        self.worker_watcher = self.watcher.begin_session(iterator, self.config)
        self.backpressure = Backpressure(self.config, iterator)
        self.receiver = BatchReceiver(reader, self.config, self.backpressure, self.watcher)
        self.workers: dict[int, BaseProcess] = {}
        self.readers = Readers()
        self.snapshots: Series | None = None  # of the dataset, while workers are being started
        self._pid = os.getpid()
        self._results, self._has_begun = 0, False
        iterator._worker_result_queue = self.receiver
        iterator._workers_done_event = self.config.done
        setattr(iterator, registry.SESSION, self)

    @staticmethod
    def of(iterator: object) -> "LoaderSession | None":
        return getattr(iterator, registry.SESSION, None)

    def add_worker(self, worker_id: int, process: BaseProcess) -> None:
        self.workers[worker_id] = process
        self.watcher.note_worker(worker_id, process)

    def begin_epoch(self, iterator: Any) -> None:
        if self._has_begun:
            self.receiver.resume(self.workers)
            self.watcher.begin_epoch()
            return
        self._has_begun = True
        iterator._index_queues[:] = [
            TaskQueue(each, functools.partial(self.watcher.note_task, worker_id))
            for worker_id, each in enumerate(iterator._index_queues)
        ]

    def end_epoch(self) -> None:
        if self._pid == os.getpid():
            self.watcher.end_epoch()

    def wait_for_starts(self) -> None:
        """Before torch gives the workers their last seconds, of which a start must take none."""
        while self._pid == os.getpid() and (starting := self._still_starting()):
            time.sleep(0.005)
            if (now := time.monotonic()) >= self.watcher.due:
                self.watcher.look(now, self._results, [(each, None) for each in starting])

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
            if now >= self.watcher.due:
                self.watcher.look(now, self._results, self._awaited(iterator))
            # All that a dead worker sent has been delivered if the channel was empty after that.
            was_drained = self.receiver.found_empty_at > dead_since
            try:
                result = iterator._data_queue.get(timeout=min(TICK, max(0, deadline - now)))
            except queue.Empty:
                now = time.monotonic()
            else:
                self._results += 1
                return True, result
            self.watcher.note_long_wait()
            all_awaited = self._awaited(iterator)
            dead = [each for each in all_awaited if not self.workers[each[0]].is_alive()]
            if dead:
                dead_since = min(dead_since, now)
                if was_drained or not (iterator._pin_memory or self.receiver.has_records()):
                    worker = self.workers[dead[0][0]]
                    words = _torchs_words(worker.pid, worker.exitcode)
                    raise _error(words, self.watcher.explain_death, dead[0])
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
                raise _error(words, self.watcher.explain_timeout, all_awaited)

    def _still_starting(self) -> list[int]:
        return [each for each in self.readers.unfinished() if self.workers[each].is_alive()]

    def _awaited(self, iterator: Any) -> list[Awaited]:
        if resuming := sorted(self.receiver.yet_to_resume.copy()):
            return [(worker_id, None) for worker_id in resuming]
        all_awaited: list[Awaited] = [
            (task[0], index)
            for index, task in getattr(iterator, "_task_info", {}).items()
            if len(task) == 1 and iterator._workers_status[task[0]]
        ]
        if not all_awaited:  # torchdata's workers also answer when they have started
            return [(worker_id, None) for worker_id in self.workers]
        return all_awaited[:1] if getattr(iterator, "_in_order", True) else all_awaited


def _torchs_words(pid: int | None, code: int | None) -> str:
    """How stock torch begins its report, which programs and search engines know."""
    if code is not None and code < 0:
        return f"DataLoader worker (pid {pid}) is killed by signal: {signal.strsignal(-code)}."
    return f"DataLoader worker (pid(s) {pid}) exited unexpectedly"


def _error(words: str, explain: Callable[..., str], *arguments: object) -> RuntimeError:
    """A diagnosis that cannot read its figures must not hide the failure that it is about."""
    with ignoring(OSError):
        words += f"\nshmpool: {explain(*arguments)}"
    return RuntimeError(words)
