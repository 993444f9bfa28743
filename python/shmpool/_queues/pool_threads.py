"""Two faults of a stock Pool's threads, which a fast transport brings out."""

import functools
import threading
from collections.abc import Callable
from multiprocessing import pool, queues
from types import SimpleNamespace
from typing import Any

from .._runtime import runtime

_SECONDS_BETWEEN_LOOKS = 0.05


def without_results(stock: Callable[..., Any]) -> Callable[..., Any]:
    def _get_sentinels(self: Any) -> list[Any]:
        """That thread is told separately when the last result is in, which is all that it needs."""
        skipped = self._outqueue._reader if runtime.choice.queues else None
        return [sentinel for sentinel in stock(self) if sentinel is not skipped]

    return _get_sentinels


def giving_up(stock: Callable[..., Any]) -> Callable[..., Any]:
    def _handle_tasks(tasks: Any, put: Any, results: Any, *others: Any) -> None:
        """That thread uses the queue of results only to put a last None, which ends its reader."""
        if runtime.choice.queues and isinstance(results, queues.SimpleQueue):
            results = SimpleNamespace(put=functools.partial(_put_unless_terminated, results))
        stock(tasks, put, results, *others)

    return _handle_tasks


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
