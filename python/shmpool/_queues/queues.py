"""Queues that pickle on the caller's thread.

Stock queues pickle on a feeder thread. There an error reaches nobody, and a tensor would move while
its owner goes on writing to it. Here the feeder only writes what does not fit the pipe at once.
"""

import functools
import queue
import select
import weakref
from collections.abc import Callable
from concurrent.futures import process
from multiprocessing import queues
from typing import Any

from .. import _core, _errors
from .._runtime import runtime
from .._transport import sharing
from . import pipes, tasks

_Queue: Any = queues.Queue
_LONGEST_AT_ONCE = select.PIPE_BUF - 4  # written whole, behind its four bytes of length


def putting(stock: Callable[..., Any]) -> Callable[..., Any]:
    def put(self: Any, obj: object, block: bool = True, timeout: float | None = None) -> None:
        kind = type(self)
        # A subclass with a feeder of its own, such as loky's, pickles in its own way.
        has_stock_feeder = kind._start_thread is _Queue._start_thread and kind._feed is _Queue._feed
        if not runtime.choice.on or not has_stock_feeder or self._closed:
            stock(self, obj, block, timeout)
            return
        if not self._sem.acquire(block, timeout):
            raise queue.Full
        try:
            obj = _pickled(self, obj)
        except BaseException:
            self._sem.release()
            raise
        _enqueue(self, obj)

    return put


def simple_putting(stock: Callable[..., Any]) -> Callable[..., Any]:
    def put(self: Any, obj: object) -> None:
        _toward(self, stock, self, obj)

    return put


def _toward(self: Any, action: Callable[..., Any], *arguments: Any) -> Any:
    channel, item = pipes.channel_of(self._writer), arguments[-1]
    if type(item) in (process._CallItem, process._ResultItem):
        on_failure = tasks.for_executor(item)
        return sharing.toward(channel, sharing.or_else, on_failure, action, *arguments)
    return sharing.toward(channel, action, *arguments)


def _pickled(self: Any, item: object) -> object:
    """An item that cannot be pickled is left to the feeder, which reports it as on stock."""
    try:
        return sharing.Pickled(_toward(self, queues._ForkingPickler.dumps, item))  # type: ignore[attr-defined]
    except Exception as error:
        # An executor's put must not raise. It hears of errors through its own hook.
        has_hook = self._on_queue_feeder_error is not _Queue._on_queue_feeder_error
        is_short = isinstance(error, _errors.OutOfSharedMemoryError)
        if (is_short and not has_hook) or _errors.is_from_signal_handler(error):
            raise
        return item


def _enqueue(self: Any, item: object) -> None:
    with self._notempty:
        if isinstance(self, queues.JoinableQueue):
            with self._cond:  # type: ignore[attr-defined]
                self._unfinished_tasks.release()  # type: ignore[attr-defined]
        if type(item) is not sharing.Pickled or not _write_at_once(self, item.data):
            _hand_to_feeder(self, item)


def _hand_to_feeder(self: Any, item: object) -> None:
    if self._thread is None:
        self._start_thread()
    self._buffer.append(item)
    self._notempty.notify()


def _write_at_once(self: Any, data: bytes | memoryview) -> bool:
    """Waking the feeder costs about as much as all the rest. It must be idle, to keep the order."""
    is_idle = self._thread is None or (not self._buffer and self._notempty._waiters)
    if not is_idle or len(data) > _LONGEST_AT_ONCE or not self._wlock.acquire(False):
        return False
    try:
        if not _core.can_write_at_once(self._writer.fileno()):
            return False
        self._send_bytes(data)
    finally:
        self._wlock.release()
    if self._close is None:
        # Two things that a feeder does besides writing. It closes the pipe when the queue is
        # closed, and it keeps the pipe open for finalizers that use a queue in a garbage cycle.
        self._close = functools.partial(_close_both, self._reader, self._writer)
        weakref.finalize(self, id, (self._reader, self._writer)).atexit = False
    return True


def _close_both(reader: Any, writer: Any) -> None:
    reader.close()
    writer.close()
