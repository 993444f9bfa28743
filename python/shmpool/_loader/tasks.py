"""The trainer's end of a worker's queue of indices.

Waking a feeder thread for each batch costs the trainer more than receiving a small batch does. A
task is nearly always a few numbers, whose pickling no program can notice, so it is written at once.
The first task that is anything else, or that might not fit the pipe, starts stock's feeder. That
then carries all later tasks too, which keeps their order.
"""

import fcntl
import io
import mmap
import os
import pickle
import select
from collections.abc import Callable
from multiprocessing import connection, queues
from typing import Any

from .._base import patching
from .._multiprocessing import items

_queues: Any = queues  # for their private names
_WORKER_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")

patching.relies_on("loader", *patching.within("multiprocessing.queues:Queue#", "_thread _closed"))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """It is called for all but built-in values. The loader's own commands may pass."""
        kind = value if type(value) is type else type(value)
        if type(kind) is not type or kind.__module__ not in _WORKER_MODULES:
            raise pickle.PicklingError
        return NotImplemented


class TaskQueue:
    """Stands in for that queue."""

    def __init__(self, queue: Any, note: Callable[[Any], None]) -> None:
        self._queue, self._note = queue, note
        is_stocks = type(queue) is _queues.Queue and type(queue._writer) is connection.Connection
        # A packet of up to PIPE_BUF bytes takes at most one of the pipe's pages.
        self._places = 0
        if is_stocks and items.may_replace(_queues._ForkingPickler):
            self._places = fcntl.fcntl(queue._writer, fcntl.F_GETPIPE_SZ) // mmap.PAGESIZE

    def put(self, task: Any, *args: Any, **kwargs: Any) -> None:
        self._note(task)
        queue = self._queue
        may_write = self._places and queue._thread is None and not queue._closed
        if may_write and queue.qsize() < self._places and (packet := _packet_of(task)):
            queue._sem.acquire()
            os.write(queue._writer.fileno(), packet)
        else:
            queue.put(task, *args, **kwargs)

    def close(self) -> None:
        self._queue.close()
        if self._places and self._queue._thread is None:  # a feeder would close them as it ends
            self._queue._reader.close()
            self._queue._writer.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


def _packet_of(task: object) -> bytes | None:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(task)
    except pickle.PicklingError:
        return None
    packet = file.tell().to_bytes(items.FRAME, "big") + file.getvalue()
    return packet if len(packet) <= select.PIPE_BUF else None
