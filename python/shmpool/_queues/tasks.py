"""A task whose tensors cannot be sent or received fails alone.

A `get` that raises would hang a Pool and break an executor. So each of their messages says what
the receiver is to get in its place.
"""

import functools
from collections.abc import Callable
from concurrent.futures import process
from typing import Any, NoReturn

from .._errors import OutOfSharedMemoryError
from .._transport import sharing


def for_executor(item: Any) -> sharing.OnFailure:
    is_call = isinstance(item, process._CallItem)
    if is_call:
        return functools.partial(_failed_call, item.work_id)
    return functools.partial(_failed_call_result, item.work_id, getattr(item, "exit_pid", None))


def pool_worker(stock: Callable[..., Any]) -> Callable[..., Any]:
    def worker(inqueue: Any, outqueue: Any, *args: Any, **kwargs: Any) -> Any:
        return stock(inqueue, _Results(outqueue), *args, **kwargs)

    return worker


def pool_task_handler(stock: Callable[..., Any]) -> Callable[..., Any]:
    def handle_tasks(tasks: Any, put: Callable[[Any], None], *args: Any, **kwargs: Any) -> Any:
        def put_task(task: Any) -> None:
            on_failure = functools.partial(_failed_task, *(task or ())[:2])
            sharing.or_else(on_failure, put, task)

        return stock(tasks, put_task, *args, **kwargs)

    return handle_tasks


class _Results:
    """Stands in for a Pool worker's queue of results."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def put(self, result: tuple[int, int, object]) -> None:
        job, part, _ = result
        on_failure = functools.partial(_failed_result, job, part)
        try:
            sharing.or_else(on_failure, self._queue.put, result)
        except OutOfSharedMemoryError as error:  # or it would arrive as a MaybeEncodingError
            self._queue.put(on_failure(error))


def _failed_task(job: int, part: int, error: Exception) -> object:
    return job, part, _fail, (error,), {}


def _failed_result(job: int, part: int, error: Exception) -> object:
    return job, part, (False, error)


def _failed_call(work_id: int, error: Exception) -> object:
    return process._CallItem(work_id, _fail, (error,), {})


def _failed_call_result(work_id: int, exit_pid: int | None, error: Exception) -> object:
    result = process._ResultItem(work_id, error)
    result.exit_pid = exit_pid  # type: ignore[attr-defined,unused-ignore]
    return result


def _fail(error: Exception) -> NoReturn:
    raise error
