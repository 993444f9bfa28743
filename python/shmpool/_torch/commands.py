"""A short cut through a worker's index queue.

Stock torch hands every list of indices to a feeder thread. Waking that thread costs the trainer
about as much as receiving a small batch, and the list nearly always fits the pipe at once.
"""

import functools
import pickle
import select
from multiprocessing.queues import Queue
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._transport import channel
from . import spare

_LONGEST = select.PIPE_BUF - 4  # written whole, behind its four bytes of length


def shorten(queue: object) -> None:
    if type(queue) is Queue:
        queue.__class__ = _IndexQueue


class _IndexQueue(Queue):  # type: ignore[type-arg]
    """The trainer is its only writer."""

    def put(self: Any, obj: object, block: bool = True, timeout: float | None = None) -> None:
        data = ForkingPickler.dumps(obj)
        # Once the feeder has a message, all later ones follow it, to stay in order.
        direct = self._thread is None and not self._closed and len(data) <= _LONGEST
        if direct and channel.ready(self._writer.fileno(), select.POLLOUT, 0):
            self._sem.acquire()
            self._writer.send_bytes(data)
        else:
            Queue.put(self, _Pickled(bytes(data)), block, timeout)

    def _reset(self: Any, after_fork: bool = False) -> None:
        """Runs as the worker starts. The stock poll builds a selector for every wait."""
        Queue._reset(self, after_fork)  # type: ignore[attr-defined]
        self._poll = functools.partial(_poll, self._reader.fileno())


def _poll(fd: int, timeout: float = 0.0) -> bool:
    moment = min(max(timeout, 0), spare.PATIENCE)
    if channel.ready(fd, select.POLLIN, moment):
        return True
    spare.drop()
    return channel.ready(fd, select.POLLIN, max(timeout - moment, 0))


class _Pickled:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)
