"""A queue's feeder thread, which runs stock's own loop with the codec as its pickler.

On stock, the full pipe stops a feeder, and the backlog waits by reference. A message that names
blocks is short, so this feeder also stops while its unread messages hold 64 MiB of values.

A feeder whose join was cancelled is still running when the interpreter ends. Python then unwinds
it at its next wait for the GIL, which aborts the process if that is inside torch or the codec. So
the exit first halts each feeder at a point where it is in neither.
"""

import collections
import os
import pickle
import selectors
import threading
import time
import types
from multiprocessing import connection, queues
from typing import Any

from .._base import _core, log
from .._base.descriptors import unread_bytes
from .._base.errors import OutOfSharedMemoryError
from .._base.patching import Function, patch, within
from .._base.runtime import runtime
from .._codec import messages
from . import items, pipes
from .items import EncodedItem

_queues: Any = queues  # for their private names
_MOST_AHEAD = 64 << 20
# A message with a tensor is padded to this, so that no more of them fit the pipe than on stock.
_AS_LONG_AS_STOCKS = 336
_GRACE = 1.0  # seconds in which a reader that has read everything may still let go of something
_SECONDS_TO_HALT = 2.0  # the program's own pickling code may never return
_AFTER_THE_JOINS = -10  # multiprocessing joins its feeders with an exit priority of -5

_running: set["_Feeder"] = set()
os.register_at_fork(after_in_child=_running.clear)


@patch(
    "queues",
    "multiprocessing.queues:Queue._feed",
    "multiprocessing.queues:Queue._on_queue_feeder_error",
    *within("multiprocessing.queues:Queue._feed#", "_ForkingPickler send_bytes writelock onerror"),
    "multiprocessing.connection:_WaitSelector",
)
def patch_feed(
    buffer: Any, notempty: Any, send_bytes: Any, writelock: Any, *others: Any, original: Function
) -> None:
    """Has the feeder thread encode each item for the channel."""
    has_own_hook = _queues.Queue._on_queue_feeder_error not in others
    feeder = _Feeder(send_bytes, writelock, has_own_hook)
    names = original.__globals__ | {"_ForkingPickler": feeder}
    loop = types.FunctionType(original.__code__, names, closure=original.__closure__)
    _running.add(feeder)
    log.at_exit(_halt_feeders, _AFTER_THE_JOINS)
    try:
        loop(buffer, notempty, feeder.send_bytes, feeder, *others)
    finally:
        _running.discard(feeder)


def _halt_feeders() -> None:
    feeders = _running.copy()
    for feeder in feeders:
        feeder.must_halt = True
    deadline = time.monotonic() + _SECONDS_TO_HALT
    while any(feeder.is_encoding for feeder in feeders) and time.monotonic() < deadline:
        time.sleep(0.001)


class _Feeder:
    """Stands in for the loop's pickler, its lock and its way of writing, which it calls in turn."""

    def __init__(self, send_bytes: Any, lock: Any, has_own_hook: bool) -> None:
        self._send_bytes, self._has_own_hook = send_bytes, has_own_hook
        self._acquire, self.release = lock.acquire, lock.release
        self._writer: Any = getattr(send_bytes, "__self__", None)
        self.is_encoding = self.must_halt = False
        self._written = 0  # bytes, to the pipe
        # For each message that may be unread: where it ends in those bytes, and its values' size.
        self._ahead: collections.deque[tuple[int, int]] = collections.deque()
        self._bytes_ahead = 0
        self._short_since: float | None = None  # when waiting for room ceased to be of any use

    def dumps(self, item: Any) -> Any:
        self.is_encoding = True
        if self.must_halt:
            self._halt()
        try:
            if not items.may_replace(_queues._ForkingPickler):
                return _queues._ForkingPickler.dumps(item)
            message = items.encode(item, pipes.channel_of(self._writer), self._wait_for_room)
        except BaseException as error:
            if self._has_own_hook or not isinstance(error, OutOfSharedMemoryError):
                self.is_encoding = False
                raise
            # The caller of put has gone on, so the reader's get raises it.
            return pickle.dumps(messages.Call(messages.fail, error))
        if type(message) is EncodedItem:
            self._short_since = None
        return message

    def acquire(self) -> None:
        """The loop has dropped the item by now, which may have called torch."""
        self.is_encoding = False
        self._acquire()

    def send_bytes(self, message: Any) -> None:
        """The loop holds the queue's lock, so no other sender adds to the pipe meanwhile."""
        if type(message) is EncodedItem:
            message = self._commit(message)
        self._written += items.FRAME + len(message)
        self._send_bytes(message)

    def _halt(self) -> None:
        self.is_encoding = False
        threading.Event().wait()

    def _commit(self, encoded: EncodedItem) -> bytes:
        if isinstance(self._writer, connection.Connection):
            self._wait_for_reader(encoded.value_bytes)
        self.is_encoding = True  # it does not halt here, where it has the lock
        try:
            data = encoded.commit().ljust(_AS_LONG_AS_STOCKS if encoded.shares else 0)
            encoded.let_go()  # the loop keeps the object until its next item
        finally:
            self.is_encoding = False
        if encoded.value_bytes:
            self._ahead.append((self._written + items.FRAME + len(data), encoded.value_bytes))
            self._bytes_ahead += encoded.value_bytes
        return data

    def _wait_for_reader(self, value_bytes: int) -> None:
        began = time.monotonic()
        while value_bytes and self._is_far_ahead():
            time.sleep(min(0.0002 + (time.monotonic() - began) / 8, 0.02))
        # A sender may exit without its backlog, which must not belong to the channel by then.
        if _core.is_full(self._writer.fileno()):  # which keeps the GIL, as the selector does not
            with connection._WaitSelector() as selector:  # type: ignore[attr-defined]
                selector.register(self._writer, selectors.EVENT_WRITE)
                selector.select()

    def _is_far_ahead(self) -> bool:
        """Other senders' bytes in the pipe can only make more of this one's seem unread."""
        if self._bytes_ahead < _MOST_AHEAD:
            return False
        fd = self._writer.fileno()
        read = self._written - unread_bytes(fd)
        while self._ahead and self._ahead[0][0] <= read:
            self._bytes_ahead -= self._ahead.popleft()[1]
        return self._bytes_ahead >= _MOST_AHEAD and _core.has_peer(fd)

    def _wait_for_room(self) -> bool:
        """The codec calls this when a tensor does not fit. Returns whether to try it again."""
        if self._has_memory_in_the_pipe():
            self._short_since = None
        elif self._short_since is None:
            self._short_since = time.monotonic()
        elif time.monotonic() - self._short_since > _GRACE:
            return False
        time.sleep(0.005)
        if self.must_halt:
            self._halt()
        return True

    def _has_memory_in_the_pipe(self) -> bool:
        if (channel := pipes.channel_of(self._writer)) is None:
            return False
        fd = self._writer.fileno()
        # Where torch shares the tensors itself, the pool does not know which messages have any.
        may_hold = not runtime.moves_storages() or channel.pool.has_unread_messages(channel.owner)
        return may_hold and unread_bytes(fd) > 0 and _core.has_peer(fd)
