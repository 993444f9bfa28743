"""Queues that pickle on the caller's thread.

Stock queues pickle on a feeder thread. There an error reaches nobody, and a tensor would move while
its owner goes on writing to it. Here the feeder only writes what does not fit the pipe at once.
"""

import functools
import queue
import select
from collections.abc import Callable
from concurrent.futures import process
from multiprocessing import connection, queues
from typing import Any

from .. import _core, _descriptor, _errors
from .._runtime import runtime
from .._transport import sharing
from . import pipes, tasks

_queues: Any = queues  # for their private names
_Queue = _queues.Queue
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
            data = _toward(self, _queues._ForkingPickler.dumps, obj)
        except BaseException as error:
            self._sem.release()
            if _is_for_the_caller(self, error):
                raise
            self._on_queue_feeder_error(error, obj)
        else:
            _enqueue(self, data)

    return put


def simple_putting(stock: Callable[..., Any]) -> Callable[..., Any]:
    def put(self: Any, obj: object) -> None:
        _toward(self, stock, self, obj)

    return put


def _toward(self: Any, action: Callable[..., Any], *arguments: Any) -> Any:
    channel, item = pipes.channel_of(self._writer), arguments[-1]
    if type(item) in (process._CallItem, process._ResultItem):
        on_failure = tasks.for_executor(item)
        return sharing.toward(action, *arguments, channel=channel, on_failure=on_failure)
    return sharing.toward(action, *arguments, channel=channel)


def _is_for_the_caller(self: Any, error: BaseException) -> bool:
    """Any other error goes to the feeder's hook, as on stock. An executor's put must not raise."""
    has_own_hook = self._on_queue_feeder_error is not _Queue._on_queue_feeder_error
    if isinstance(error, _errors.OutOfSharedMemoryError) and not has_own_hook:
        return True
    return not isinstance(error, Exception) or _errors.is_from_signal_handler(error)


def _enqueue(self: Any, data: bytes | memoryview) -> None:
    with self._notempty._lock:  # a Ctrl-C inside the condition's own __enter__ leaves it locked
        if isinstance(self, _queues.JoinableQueue):
            with self._cond:
                self._unfinished_tasks.release()
        if not _write_at_once(self, data):
            if self._thread is None:
                self._start_thread()
            self._buffer.append(sharing.Pickled(data))
            self._notempty.notify()


def _write_at_once(self: Any, data: bytes | memoryview) -> bool:
    """Waking the feeder costs about as much as all the rest. It must be idle, to keep the order."""
    is_idle = self._thread is None or (not self._buffer and self._notempty._waiters)
    is_short = len(data) <= _LONGEST_AT_ONCE and type(self._writer) is connection.Connection
    if not is_idle or not is_short:
        return False
    packet = len(data).to_bytes(4, "big") + data  # as Connection.send_bytes frames it
    if not _core.write_at_once(self._wlock._semlock, self._writer.fileno(), packet):
        return False
    if self._close is None:  # two things that a feeder does besides writing
        self._close = functools.partial(_close_both, self._reader, self._writer)
        _descriptor.keep_pipe_open(self)
    return True


def _close_both(reader: Any, writer: Any) -> None:
    reader.close()
    writer.close()
