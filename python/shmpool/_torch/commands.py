"""A short cut through a worker's index queue.

Stock torch hands every list of indices to a feeder thread. Waking that thread costs the trainer
about as much as receiving a small batch, and the list nearly always fits the pipe at once.
"""

import pickle
import select
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._transport import channel

_LONGEST = select.PIPE_BUF - 4  # written whole, behind its four bytes of length


def write_directly(queue: Any) -> None:
    """In the trainer, which is the queue's only writer."""
    reference = weakref.ref(queue)  # a cycle would keep the pipe open past the epoch

    def put(item: object, block: bool = True, timeout: float | None = None) -> None:
        queue: Any = reference()
        data = ForkingPickler.dumps(item)
        # Once the feeder has a message, all later ones follow it, to stay in order.
        direct = queue._thread is None and not queue._closed and len(data) <= _LONGEST
        if direct and channel.ready(queue._writer.fileno(), select.POLLOUT, 0):
            queue._sem.acquire()
            queue._writer.send_bytes(data)
        else:
            type(queue).put(queue, _Pickled(bytes(data)), block, timeout)

    queue.put = put


def poll_directly(queue: Any) -> None:
    """In the worker, where stock builds a selector for every wait."""
    fd = queue._reader.fileno()
    queue._poll = lambda timeout=0.0: channel.ready(fd, select.POLLIN, max(timeout, 0))


class _Pickled:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)
