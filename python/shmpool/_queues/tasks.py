"""A task whose tensors cannot be sent or received fails alone.

A `get` that raises would hang a Pool and break an executor. So each of their messages says what
the receiver is to get in its place.
"""

import functools
from collections.abc import Callable
from concurrent.futures import process
from multiprocessing import pool
from typing import Any, NoReturn

from torch.multiprocessing import pool as torch_pool

import _shmpool_boot

from .._errors import OutOfSharedMemoryError
from .._runtime import runtime
from .._transport import sharing

_pool: Any = pool


def for_executor(item: Any) -> sharing.OnFailure:
    if isinstance(item, process._CallItem):
        return functools.partial(_failed_call, item.work_id)
    return functools.partial(_failed_call_result, item.work_id, getattr(item, "exit_pid", None))


def take_over(worker: Any) -> None:
    """If the process is a Pool's, give it a stand-in for its queue of results."""
    target = getattr(worker, "_target", None)
    if target is _pool.worker or target is torch_pool.clean_worker:
        tasks, results, *more = worker._args
        worker._args = tasks, _shmpool_boot.PoolResults(results), *more


def put_result(queue: Any, result: tuple[int, int, object]) -> None:
    job, part, _ = result
    on_failure = functools.partial(_failed_result, job, part)
    try:
        sharing.toward(queue.put, result, on_failure=on_failure)
    except OutOfSharedMemoryError as error:  # or it would arrive as a MaybeEncodingError
        queue.put(on_failure(error))


def pool_task_handler(stock: Callable[..., Any]) -> Callable[..., Any]:
    def handle_tasks(tasks: Any, put: Callable[[Any], None], *args: Any, **kwargs: Any) -> Any:
        def put_task(task: Any) -> None:
            on_failure = functools.partial(_failed_task, *(task or ())[:2])
            sharing.toward(put, task, on_failure=on_failure)

        return stock(tasks, put_task, *args, **kwargs)

    return handle_tasks


def without_results(stock: Callable[..., Any]) -> Callable[..., Any]:
    def _get_sentinels(self: Any) -> list[Any]:
        """That thread is told separately when the last result is in, which is all that it needs."""
        skipped = self._outqueue._reader if runtime.choice.on else None
        return [sentinel for sentinel in stock(self) if sentinel is not skipped]

    return _get_sentinels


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
