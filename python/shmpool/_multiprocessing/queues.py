"""Reading from queues, and writing to a ``SimpleQueue``. ``Queue.put`` is stock's own."""

from multiprocessing import queues
from typing import Any

from .._base.errors import OutOfSharedMemoryError
from .._base.patching import Function, patch, within
from . import items, pipes

_queues: Any = queues  # for their private names
_NESTED = "_shmpool_nested"


@patch(
    "queues",
    "multiprocessing.queues:SimpleQueue.put",
    *within("multiprocessing.synchronize:Lock#", "_semlock _is_mine"),
    only="_ForkingPickler _wlock _writer",
)
def patch_simple_queue_put(
    self: Any, obj: object, *, original: Function, is_finalizing: Function
) -> None:
    """Encodes the item for the channel."""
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
    # A finalizer or a signal handler may put while its thread has the lock. It would wait for
    # itself, so it leaves its message to the call that it has interrupted.
    if self._wlock._semlock._is_mine():
        vars(self).setdefault(_NESTED, []).append(encoded)
        return
    try:
        with self._wlock:
            pipes.write(self._writer, encoded, channel)
    finally:
        while nested := vars(self).get(_NESTED):
            with self._wlock:
                if nested:
                    pipes.write(self._writer, nested.pop(0), channel)


@patch(
    "queues",
    "multiprocessing.queues:SimpleQueue.get",
    "multiprocessing.queues:SimpleQueue#_rlock",
    only="_ForkingPickler _rlock _reader",
)
def patch_simple_queue_get(self: Any, *, original: Function, is_finalizing: Function) -> Any:
    """Reads a message as it is, since it is loaded at once."""
    if is_finalizing():
        return original(self)
    read = pipes.reader_of_messages(self._reader)
    with self._rlock:
        data = read()
    return _queues._ForkingPickler.loads(data)


@patch("queues", "multiprocessing.queues:Queue._reset", "multiprocessing.queues:Queue#_recv_bytes")
def patch_reset(self: Any, *args: Any, original: Function, **kwargs: Any) -> None:
    """Has `get` do the same."""
    original(self, *args, **kwargs)
    self._recv_bytes = pipes.reader_of_messages(self._reader)
