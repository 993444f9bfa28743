"""A queue's feeder thread, which runs stock's own loop with the codec as its pickler.

On stock, the full pipe stops a feeder, and the backlog waits by reference. A message that names
blocks is short. So it is padded in proportion to its values, and the feeder waits while the unread
bytes in the pipe stand for 64 MiB. That leaves most of the pipe free for a process that is exiting,
which does not wait, so that it can be joined before its items are read.
"""

import pickle
import selectors
import threading
import time
import types
from multiprocessing import connection, queues, util
from typing import Any

from .._base import _core
from .._base.descriptors import unread_bytes
from .._base.errors import OutOfSharedMemoryError
from .._base.patching import Function, patch, within
from .._codec import messages
from . import items, pipes
from .items import EncodedItem, Pickled

_queues: Any = queues  # for their private names
# An attribute of the thread. The loop keeps an item that it failed to pickle until its next one.
KEEPS_AN_ITEM = "_shmpool_keeps_an_item"
_MOST_AHEAD = 64 << 20
_VALUE_BYTES_FOR_ONE_OF_PADDING = 4096


@patch(
    "queues",
    "multiprocessing.queues:Queue._feed",
    *within("multiprocessing.queues:Queue._feed#", "_ForkingPickler send_bytes onerror"),
    "multiprocessing.connection:_WaitSelector",
)
def patch_feed(original: Function) -> Function:
    """Has the feeder thread encode each item for the channel."""

    def _feed(buffer: Any, notempty: Any, send_bytes: Any, *others: Any) -> None:
        has_own_hook = _queues.Queue._on_queue_feeder_error not in others
        feeder = _Feeder(send_bytes, has_own_hook)
        names = original.__globals__ | {"_ForkingPickler": feeder}
        loop = types.FunctionType(original.__code__, names, closure=original.__closure__)
        loop(buffer, notempty, feeder.send_bytes, *others)

    return _feed


def must_wait(writer: Any, encoded: EncodedItem) -> bool:
    if not encoded.value_bytes or util.is_exiting():
        return False
    fd = writer.fileno()
    is_far_ahead = unread_bytes(fd) * _VALUE_BYTES_FOR_ONE_OF_PADDING >= _MOST_AHEAD
    return is_far_ahead and _core.has_peer(fd)


def commit(encoded: EncodedItem) -> bytes:
    if util.is_exiting():
        return encoded.commit()
    return encoded.commit(min(encoded.value_bytes, _MOST_AHEAD) // _VALUE_BYTES_FOR_ONE_OF_PADDING)


class _Feeder:
    def __init__(self, send_bytes: Any, has_own_hook: bool) -> None:
        self._send_bytes, self._has_own_hook = send_bytes, has_own_hook
        self._thread = vars(threading.current_thread())
        self._writer = getattr(send_bytes, "__self__", None)

    def dumps(self, item: Any) -> Any:
        self._thread[KEEPS_AN_ITEM] = True
        message = self._encode(item)
        self._thread[KEEPS_AN_ITEM] = False
        return message

    def _encode(self, item: Any) -> Any:
        kind = type(item)
        if kind is Pickled:
            return item.data
        if kind is EncodedItem:
            return item
        if not items.may_replace(_queues._ForkingPickler):
            return _queues._ForkingPickler.dumps(item)
        try:
            return items.encode(item, pipes.channel_of(self._writer))
        except OutOfSharedMemoryError as error:
            if self._has_own_hook:
                raise
            # The caller of put has gone on, so the reader's get raises it.
            return pickle.dumps(messages.Call(messages.fail, error))

    def send_bytes(self, message: Any) -> None:
        """The loop holds the queue's lock, so other senders cannot keep this one waiting."""
        if type(message) is EncodedItem:
            if isinstance(self._writer, connection.Connection):
                self._wait_for_reader(message)
            message, encoded = commit(message), message
            encoded.let_go()  # the loop keeps the object until its next item
        self._send_bytes(message)

    def _wait_for_reader(self, encoded: EncodedItem) -> None:
        began = time.monotonic()
        while must_wait(self._writer, encoded):
            time.sleep(min(0.0002 + (time.monotonic() - began) / 8, 0.02))
        # A sender may exit without its backlog, which must not belong to the channel by then.
        with connection._WaitSelector() as selector:  # type: ignore[attr-defined]
            selector.register(self._writer, selectors.EVENT_WRITE)
            selector.select()
