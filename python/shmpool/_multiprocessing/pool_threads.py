"""Two faults of a stock Pool's threads, which a fast transport brings out."""

import functools
import threading
from multiprocessing import pool, queues
from types import SimpleNamespace
from typing import Any

from .._base.patching import Function, patch, within
from .._base.runtime import runtime

_SECONDS_BETWEEN_LOOKS = 0.05


@patch(
    "pool thread", "multiprocessing.pool:Pool._get_sentinels", "multiprocessing.pool:Pool#_outqueue"
)
def patch_get_sentinels(self: Any, *, original: Function) -> list[Any]:
    """Keeps the thread that replaces dead processes from spinning while a result is unread.

    That thread is told separately when the last result is in, which is all that it needs.
    """
    skipped = self._outqueue._reader if runtime.choice.queues else None
    return [sentinel for sentinel in original(self) if sentinel is not skipped]


@patch(
    "pool thread",
    "multiprocessing.pool:Pool._handle_tasks",
    "multiprocessing.pool:TERMINATE",
    *within("multiprocessing.queues:SimpleQueue#", "_wlock _writer"),
)
def patch_handle_tasks(
    tasks: Any, put: Any, results: Any, *others: Any, original: Function
) -> None:
    """Keeps `terminate` from hanging when it kills a process that is sending a result.

    That thread uses the queue of results only to put a last None, which ends its reader.
    """
    if runtime.choice.queues and isinstance(results, queues.SimpleQueue):
        results = SimpleNamespace(put=functools.partial(_put_unless_terminated, results))
    original(tasks, put, results, *others)


def _put_unless_terminated(results: Any, item: None) -> None:
    """`terminate` may kill a process that has the lock. By then it has put a None of its own."""
    thread: Any = threading.current_thread()
    while not results._wlock.acquire(timeout=_SECONDS_BETWEEN_LOOKS):
        if thread._state == pool.TERMINATE:
            return
    try:
        results._writer.send(item)
    finally:
        results._wlock.release()
