"""The worker's end of a loader, which stands in for its result queue.

It pickles and sends on the worker's own thread. Stock torch does so on a daemon thread, where an
error never reaches the trainer, and which aborts the worker if it is inside torch at exit.

A batch is pickled and copied in put(), but sent in flush(), once the worker's loop has dropped it.
A block that was lent to the collate, and is free of references by then, needs no copy.
"""

import functools
import gc
import itertools
import pickle
import time
from collections.abc import Callable
from typing import Any

from torch._utils import ExceptionWrapper

from .._base import _core, pools, shortages
from .._base.activity import Activity
from .._base.errors import OutOfSharedMemoryError
from .._base.runtime import WorkerRole, runtime
from .._codec import messages
from .._codec.batches import BatchDestination
from . import protocol
from .protocol import Answer
from .watchers import WorkerWatcher
from .worker_config import WorkerConfig


class BatchSender:
    def __init__(
        self,
        config: WorkerConfig,
        worker_id: int,
        watcher: WorkerWatcher,
        must_stop: Callable[[], bool],
    ) -> None:
        self._config, self._worker_id = config, worker_id
        self._watcher, self._must_stop = watcher, must_stop
        self._requests = itertools.count(1)
        self._packed: tuple[int | None, _core.Packer] | None = None  # with the batch's index
        # Both are set once the worker has started. If that fails, it sends only start_failure.
        self.member: _core.Member
        self.role: WorkerRole
        self.start_failure: ExceptionWrapper | None = None

    def collate(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        if runtime.worker is not self.role:  # in a process that the dataset has forked
            return collate_fn(samples)
        self._watcher.switch(Activity.COLLATE)
        self.role.pool.begin_collate(self.role.spare())
        try:
            return collate_fn(samples)
        finally:
            _core.end_collate()

    def put(self, item: tuple[Any, Any]) -> None:
        self.flush()
        key, result = item
        index = key if isinstance(key, int) else None
        batch = result[0] if self._config.with_state and index is not None else result
        if index is not None and self.start_failure is None:
            self._watcher.note_result(batch)
        failure = batch if isinstance(batch, ExceptionWrapper) else self.start_failure
        if failure is not None:
            self._fail(index, failure)
            return
        try:
            if index is not None:  # the rest say that an epoch starts, and are sent once it has
                self._watcher.switch(Activity.SENDING)
            encoded = messages.encode(item, self._trainer)
            if not isinstance(encoded, bytes):
                encoded.plan()
        except Exception:
            self._fail(index, self._wrapper())
            return
        if index is not None:
            self.role.sizes.append(0 if isinstance(encoded, bytes) else encoded.size())
        if isinstance(encoded, bytes):
            self._send(protocol.Sent(index, encoded, 0, self._watcher.figures(0, 0, len(encoded))))
        elif self._fill_or_fail(encoded, index):
            self._packed = index, encoded

    def flush(self) -> None:
        packed, self._packed = self._packed, None
        if packed is None:
            return
        index, packer = packed
        if packer.redeem_loans() and not self._fill_or_fail(packer, index):
            return
        try:
            message = messages.commit(packer)
        except Exception:
            self._fail(index, self._wrapper())
            return
        uncopied = packer.uncopied_bytes + packer.shared_bytes
        figures = self._watcher.figures(uncopied, packer.copied_bytes, packer.pickled_bytes)
        self._send(protocol.Sent(index, tuple(message), packer.size(), figures))

    def remark(self, text: str) -> None:
        self._write(protocol.Remark(text))

    def close(self) -> None:
        """What is unsent when a loader shuts down is not wanted."""

    cancel_join_thread = close

    @functools.cached_property
    def _trainer(self) -> BatchDestination:
        return BatchDestination(self._config.channel, self.role, self._config.longest_pickle)

    def _fill_or_fail(self, packer: _core.Packer, index: int | None) -> bool:
        size = 0
        try:
            try:
                return self._fill(packer, index)
            except OutOfSharedMemoryError as error:
                size, directory = packer.size(), self._config.settings.directory
                request = error.shortage.request if error.shortage else size
                raise shortages.reworded(error, shortages.FOR_A_BATCH, request, directory) from None
        except Exception:
            self._fail(index, self._wrapper(), size)
            return False

    def _fill(self, packer: _core.Packer, index: int | None) -> bool:
        """Find room for the whole batch. Returns False if the loader shuts down meanwhile."""
        role = self.role
        if index is None:
            return packer.fill(role.pool, None)
        if packer.fill(role.pool, role.spare()):
            return True
        self._watcher.switch(Activity.WAITING)
        try:
            return self._wait_for_room(packer, index)
        finally:
            self._watcher.switch(Activity.SENDING)

    def _wait_for_room(self, packer: _core.Packer, index: int) -> bool:
        """The trainer answers when it needs this batch, as backpressure.py describes."""
        role, request, began = self.role, next(self._requests), time.monotonic()
        blocked = protocol.Blocked(index, request, self.member.slot, packer.size(), None)
        self._write(blocked)
        has_told_why = False
        while not self._must_stop():
            answer = Answer.read(self.member.answer, request)
            pool = pools.open_sharing_pool() if answer is Answer.GO_AROUND else role.pool
            try:
                if packer.fill(pool or role.pool, None if answer else role.spare()):
                    return True
            except OutOfSharedMemoryError as shortage:
                if answer is not Answer.GO_FIRST:
                    raise
                if not has_told_why:
                    has_told_why = True
                    if shortage.limit != "max_size":
                        gc.collect()
                        _core.give_back_arena()
                    self._write(blocked._replace(limit=shortage.limit))
            time.sleep(min(0.0005 + (time.monotonic() - began) / 20, 0.02))
        return False

    def _wrapper(self) -> ExceptionWrapper:
        where = f"while DataLoader worker process {self._worker_id} was sending a batch"
        return ExceptionWrapper(where=where)

    def _fail(self, index: int | None, failure: ExceptionWrapper, refused_bytes: int = 0) -> None:
        try:
            pickled = pickle.dumps(failure)
        except Exception:  # a class defined inside a function; the text still names it
            failure.exc_type = RuntimeError
            pickled = pickle.dumps(failure)
        self._send(protocol.Failed(index, pickled, refused_bytes))

    def _send(self, record: protocol.Record) -> None:
        self._config.unread.acquire()
        self._write(record)

    def _write(self, record: protocol.Record) -> None:
        protocol.write(self._config.writer, self._worker_id, record, self._must_stop)
