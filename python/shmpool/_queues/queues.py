"""Queues that pickle on the caller's thread.

Stock queues pickle on a feeder thread. There an error reaches nobody, and a tensor would move while
its owner goes on writing to it. Here the feeder only writes what does not fit the pipe at once.
"""

import functools
import queue
import selectors
import sys
import time
from collections.abc import Callable
from multiprocessing import connection, queues
from typing import Any

from .. import _core, _descriptor, _errors
from . import parcels, pipes
from .parcels import Failure, Parcel, Pickled

_queues: Any = queues  # for their private names
_Queue = _queues.Queue
_LONGEST_AT_ONCE = 64 << 10  # about what a pipe holds


def putting(stock: Callable[..., Any]) -> Callable[..., Any]:
    is_finalizing = sys.is_finalizing  # by then, this module's names may be gone

    def put(self: Any, obj: object, block: bool = True, timeout: float | None = None) -> None:
        if is_finalizing():
            if self._close is not None:  # stock's feeder would exist, and none can start any more
                self._start_thread = lambda: None
        elif not self._closed and _pickles_as_stock(type(self)):
            if self._sem._semlock._is_zero():
                timeout = _wait_for_slot(self, block, timeout)
            parcel = _wrap(self, obj)
            if _put_at_once(self, parcel):
                return
            obj = Pickled(parcel) if isinstance(parcel, bytes) else parcel
        stock(self, obj, block, timeout)

    return put


def simple_putting(stock: Callable[..., Any]) -> Callable[..., Any]:
    is_finalizing = sys.is_finalizing  # by then, this module's names may be gone

    def put(self: Any, obj: object) -> None:
        channel = None if is_finalizing() else pipes.channel_of(self._writer)
        if channel is None or not parcels.may_replace(_queues._ForkingPickler):
            stock(self, obj)
            return
        try:
            parcel = parcels.wrap(obj, channel)
        except _errors.OutOfSharedMemoryError as error:
            if channel.substitute is None:
                raise
            # Or a Pool's result would arrive as a MaybeEncodingError.
            parcel = parcels.wrap(channel.substitute(obj)(error), channel)
        if isinstance(parcel, Parcel):
            pipes.write(stock, self, parcel, channel)
        else:
            stock(self, Pickled(parcel))

    return put


def _pickles_as_stock(kind: Any) -> bool:
    """A subclass with a feeder of its own, such as loky's, pickles in its own way."""
    has_stock_feeder = kind._start_thread is _Queue._start_thread and kind._feed is _Queue._feed
    return has_stock_feeder and parcels.may_replace(_queues._ForkingPickler)


def _wait_for_slot(self: Any, block: bool, timeout: float | None) -> float | None:
    """So that an item which is refused is not copied first. Returns the time that is left."""
    began = time.monotonic()
    if not _core.wait_for_slot(self._sem._semlock, block, timeout):
        raise queue.Full
    return timeout and max(0, timeout - (time.monotonic() - began))


def _wrap(self: Any, item: object) -> bytes | Parcel | Failure:
    channel, hook = pipes.channel_of(self._writer), self._on_queue_feeder_error
    try:
        return parcels.wrap(item, channel)
    except _errors.OutOfSharedMemoryError as error:
        if hook is _Queue._on_queue_feeder_error:
            raise  # but an executor's put must not
        return Failure(functools.partial(_report, self._sem, hook, error, item))
    except Exception as error:
        if not _errors.recurs(error, functools.partial(parcels.wrap, item, channel)):
            raise
        return Failure(functools.partial(_report, self._sem, hook, error, item))


def _report(slots: Any, hook: Callable[..., None], error: Exception, item: object) -> None:
    """On the feeder's thread, as on stock. An executor's hook may wait for the caller of put."""
    slots.release()
    try:
        raise error
    except Exception:
        hook(error, item)
    finally:
        error.__traceback__ = None  # its frames refer to it, and to the item


def _put_at_once(self: Any, parcel: bytes | Parcel | Failure) -> bool:
    """Waking the feeder costs about as much as all the rest. It must be idle, to keep the order."""
    if isinstance(parcel, Failure) or type(self._writer) is not connection.Connection:
        return False
    lock = self._notempty._lock
    taken: list[bool] = []
    try:
        # In one step of the interpreter. From Python 3.14, a Ctrl-C in `with` can leave it locked.
        taken += map(lock.acquire, [True])
        if self._thread is None or (not self._buffer and self._notempty._waiters):
            if _write(self, parcel.seal() if isinstance(parcel, Parcel) else parcel):
                return True
            if isinstance(parcel, Parcel):
                parcel.unseal()
    finally:
        if taken:
            lock.release()
    if isinstance(parcel, Parcel):
        # A sender may exit without its backlog, which must then not belong to the channel yet.
        parcel.before_sealing = functools.partial(_wait_for_room, self._writer)
    return False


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
        _descriptor.keep_pipe_open(self)
    return True


def _wait_for_room(writer: Any) -> None:
    with connection._WaitSelector() as selector:  # type: ignore[attr-defined]
        selector.register(writer, selectors.EVENT_WRITE)
        selector.select()


def _close_both(reader: Any, writer: Any) -> None:
    reader.close()
    writer.close()
