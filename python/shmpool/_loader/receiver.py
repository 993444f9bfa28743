"""The trainer's end of a loader, which stands in for its result queue."""

import collections
import math
import pickle
import queue
import time
from collections.abc import Iterable
from typing import Any

from torch._utils import ExceptionWrapper

from .._base import log
from .._base.interrupts import is_interrupt
from .._base.runtime import runtime
from .._codec import messages
from . import protocol
from .backpressure import Backpressure
from .watchers import LoaderWatcher
from .worker_config import WorkerConfig

TICK = 0.1  # seconds between looks at the workers, while there is nothing to read


class BatchReceiver:
    def __init__(
        self,
        reader: protocol.Reader,
        config: WorkerConfig,
        backpressure: Backpressure,
        watcher: LoaderWatcher,
    ) -> None:
        self._reader, self._config, self._backpressure = reader, config, backpressure
        self._own: collections.deque[Any] = collections.deque()
        self._delivery: messages.Delivery | None = None  # of the reader's next record
        self._watcher = watcher
        self.yet_to_resume: set[int] = set()  # workers that still send an earlier epoch's batches
        self.found_empty_at = 0.0
        self.pin_error: BaseException | None = None

    def resume(self, worker_ids: Iterable[int]) -> None:
        """Another epoch begins, and these workers have yet to hear of it."""
        self.yet_to_resume.update(worker_ids)
        self._backpressure.delivered.clear()

    def put(self, item: object) -> None:
        """The trainer's own message, which wakes the pin-memory thread."""
        self._own.append(item)
        self._reader.wake()

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        patience = 0 if not block else math.inf if timeout is None else timeout
        deadline = time.monotonic() + patience
        while not self._own:
            if self._backpressure.blocked and self._reader.is_empty():
                self._answer_workers()
            began = time.monotonic()
            found = self._reader.peek(max(0, min(deadline - began, TICK)))
            if found is None:
                if self._reader.is_empty():
                    self.found_empty_at = began
                    if time.monotonic() >= deadline:
                        raise queue.Empty
                continue
            worker_id, record = found
            if isinstance(record, (protocol.Sent, protocol.Failed)):
                return self._deliver(worker_id, record)
            self._hear(worker_id, record)
            self._reader.pop()
        return self._own.popleft()

    def qsize(self) -> int:
        semaphore = self._config.unread._semlock
        return int(semaphore.maxvalue - semaphore._get_value())

    def empty(self) -> bool:
        return self.qsize() == 0

    def has_records(self) -> bool:
        return not self._reader.is_empty()

    def close(self) -> None:
        """Nothing is ever buffered, so there is nothing to flush or to abandon."""

    cancel_join_thread = close

    def _answer_workers(self) -> None:
        if self.yet_to_resume:
            self._backpressure.turn_all_away()
        else:
            self._backpressure.answer()

    def _hear(self, worker_id: int, record: protocol.Blocked | protocol.Remark) -> None:
        if isinstance(record, protocol.Blocked):
            self._backpressure.blocked[worker_id] = record
        elif record.text not in runtime.warned:
            runtime.warned.add(record.text)
            log.info(record.text)

    def _deliver(self, worker_id: int, record: protocol.Sent | protocol.Failed) -> Any:
        """A batch never raises here: that would end the pin-memory thread and hide the cause.

        A signal handler's exception does get through, and leaves the record for the next call.
        """
        failure: Any = None
        item, began = None, time.monotonic()
        try:
            item = self._open(record)
        except Exception as error:
            if is_interrupt(error):
                raise
            where = f"while receiving a batch from DataLoader worker process {worker_id}"
            failure = ExceptionWrapper(where=where)
        if type(record) is protocol.Failed and failure is None:
            failure = item
            if record.refused_bytes:
                failure.exc_msg += self._backpressure.account_for(record.refused_bytes)
        self._backpressure.note_arrival(worker_id, fitted=failure is None)
        if record.index is None:
            self.yet_to_resume.discard(worker_id)
        self._reader.pop()
        delivery, self._delivery = self._delivery, None
        self._config.unread.release()
        is_wanted = record.index is not None and not self.yet_to_resume
        if delivery is not None:
            delivery.unpacker.let_go()
            if is_wanted:
                self._backpressure.note_delivery(record.index, delivery.unpacker)
        if is_wanted and type(record) is protocol.Sent:
            self._backpressure.note_size(record.size)
            self._watcher.note_arrival(worker_id, record.figures, time.monotonic() - began)
        if failure is None:
            return item
        if record.index is None:
            failure.reraise()
        return record.index, (failure, worker_id, None) if self._config.with_state else failure

    def _open(self, record: protocol.Sent | protocol.Failed) -> Any:
        if isinstance(record, protocol.Failed):
            return pickle.loads(record.wrapper)
        if isinstance(record.message, bytes):
            return pickle.loads(record.message)
        message = messages.Message(*record.message)
        if self._delivery is None or self._delivery.message[:2] != message[:2]:
            self._delivery = messages.Delivery(message)
        return self._delivery.open()
