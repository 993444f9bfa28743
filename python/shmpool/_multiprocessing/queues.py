"""The patches to ``Queue``, ``JoinableQueue`` and ``SimpleQueue``.

On stock, `put` leaves an item to a feeder thread, which pickles and writes it, at once or much
later. That stays so, and the feeder encodes the item into the pool. Only for a plain item does
`put` do part of the work itself, because there no program can tell:

- If the feeder is idle, `put` encodes and writes the item, which spares waking a thread.
- Otherwise it moves the item's tensors into the pool. So a shortage is raised to its caller, and no
  later write to a tensor is lost in the move. Values wait by reference.
"""

import functools
import queue
import sys
import time
from multiprocessing import connection, queues
from typing import Any

from .._base import _core, descriptors
from .._base.errors import OutOfSharedMemoryError
from .._base.interrupts import is_interrupt
from .._base.patching import Function, patch, within
from .._codec import plain
from . import feeder, items, pipes
from .items import EncodedItem, Pickled

_queues: Any = queues  # for their private names
_Queue = _queues.Queue
_QUEUE = "multiprocessing.queues:Queue"
_USED_BY_PUT = "_closed _sem _notempty _thread _start_thread _buffer"
_LONGEST_AT_ONCE = 64 << 10  # about what a pipe holds


@patch(
    "queues",
    "multiprocessing.queues:JoinableQueue.put",
    "multiprocessing.queues:JoinableQueue#_unfinished_tasks",
    only=f"{_USED_BY_PUT} _cond _unfinished_tasks",
)
@patch(
    "queues",
    _QUEUE + ".put",
    "multiprocessing.synchronize:Semaphore#_semlock",
    *within("threading:Condition#", "_lock _waiters"),
    *within(_QUEUE + ".", "_start_thread _feed _on_queue_feeder_error"),
    *within(_QUEUE + "#", f"_reader _writer _wlock _close _is_zero {_USED_BY_PUT}"),
    only=_USED_BY_PUT,
)
def patch_queue_put(original: Function) -> Function:
    """Writes a plain item itself if the feeder is idle, and otherwise moves its tensors."""
    is_finalizing = sys.is_finalizing  # by then, this module's names may be gone

    def put(self: Any, obj: object, block: bool = True, timeout: float | None = None) -> None:
        if is_finalizing():
            if self._close is not None:  # stock's feeder would exist, and none can start any more
                self._start_thread = lambda: None
        elif not self._closed:
            if self._sem._semlock._is_zero() and _may_do_early(self):
                timeout = _wait_until_not_full(self, block, timeout)
            tensors = plain.tensors_if_plain(obj)
            if tensors is not None and (tensors or _is_idle(self)) and _may_do_early(self):
                obj = _do_early(self, obj, tensors)
                if isinstance(obj, EncodedItem | Pickled) and _write_if_idle(self, obj):
                    return
        original(self, obj, block, timeout)

    return put


@patch("queues", "multiprocessing.queues:SimpleQueue.put", only="_ForkingPickler _wlock _writer")
def patch_simple_queue_put(original: Function) -> Function:
    """Encodes the item for the channel."""
    is_finalizing = sys.is_finalizing  # by then, this module's names may be gone

    def put(self: Any, obj: object) -> None:
        channel = None if is_finalizing() else pipes.channel_of(self._writer)
        if channel is None or not items.may_replace(_queues._ForkingPickler):
            original(self, obj)
            return
        try:
            encoded = items.encode(obj, channel)
        except OutOfSharedMemoryError as error:
            if channel.guard is None:
                raise
            # A Pool would otherwise report the shortage as a MaybeEncodingError.
            encoded = items.encode(channel.guard.failed(obj, error), channel)
        with self._wlock:
            if isinstance(encoded, bytes):
                self._writer.send_bytes(encoded)
            else:
                pipes.write(self._writer, encoded, channel)

    return put


def _may_do_early(self: Any) -> bool:
    """A subclass with a feeder of its own, such as loky's, pickles in its own way."""
    kind = type(self)
    has_stock_feeder = kind._start_thread is _Queue._start_thread and kind._feed is _Queue._feed
    return has_stock_feeder and items.may_replace(_queues._ForkingPickler)


def _is_idle(self: Any) -> bool:
    if self._thread is None:
        return True
    is_waiting = not self._buffer and bool(self._notempty._waiters)
    return is_waiting and not getattr(self._thread, feeder.KEEPS_AN_ITEM, False)


def _wait_until_not_full(self: Any, block: bool, timeout: float | None) -> float | None:
    """Waits first, so that an item which is refused is not copied. Returns the time left."""
    began = time.monotonic()
    if not _core.wait_until_not_full(self._sem._semlock, block, timeout):
        raise queue.Full
    return timeout and max(0, timeout - (time.monotonic() - began))


def _do_early(self: Any, item: object, tensors: list[Any]) -> object:
    """Returns the encoded item, or the item itself if it is left to the feeder."""
    try:
        if _is_idle(self):
            encoded = items.encode(item, pipes.channel_of(self._writer), only_if_plain=True)
            return Pickled(encoded) if isinstance(encoded, bytes) else encoded
        for tensor in tensors:
            tensor.untyped_storage().share_memory_()
    except OutOfSharedMemoryError:
        if self._on_queue_feeder_error is _Queue._on_queue_feeder_error:
            raise  # but an executor's put must not, and its feeder will fail that one task
    except Exception as error:
        # The item is not plain after all, or too deep for this stack, or the feeder will meet the
        # same error and report it as on stock.
        if is_interrupt(error):
            raise
    return item


def _write_if_idle(self: Any, encoded: EncodedItem | Pickled) -> bool:
    """The feeder must be idle throughout, so that the items keep their order."""
    if type(self._writer) is not connection.Connection:
        return False
    lock = self._notempty._lock
    taken: list[bool] = []
    try:
        # In one step of the interpreter. From Python 3.14, a Ctrl-C in `with` can leave it locked.
        taken += map(lock.acquire, [True])
        if not _is_idle(self):
            return False
        if isinstance(encoded, Pickled):
            return _write(self, encoded.data)
        if feeder.must_wait(self._writer, encoded):
            return False
        if not (is_written := _write(self, feeder.commit(encoded))):
            encoded.withdraw()
        return is_written
    finally:
        if taken:
            lock.release()


def _write(self: Any, data: bytes) -> bool:
    if len(data) > _LONGEST_AT_ONCE:
        return False
    packet = len(data).to_bytes(4, "big") + data  # as Connection.send_bytes frames it
    tasks = self._unfinished_tasks._semlock if isinstance(self, _queues.JoinableQueue) else None
    fd = self._writer.fileno()
    if not _core.put_at_once(self._sem._semlock, self._wlock._semlock, tasks, fd, packet):
        return False
    if self._close is None:  # two things that a feeder does besides writing
        self._close = functools.partial(_close_both, self._reader, self._writer)
        descriptors.keep_pipe_open(self)
    return True


def _close_both(reader: Any, writer: Any) -> None:
    reader.close()
    writer.close()
