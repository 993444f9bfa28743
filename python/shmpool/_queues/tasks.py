"""A task whose tensors cannot be sent or received fails alone.

A `get` that raises would hang a Pool and break an executor. So each of their messages says what
the receiver is to get in its place.
"""

import functools
from typing import Any, NoReturn

from .._transport.destinations import OnFailure
from . import pipes


def mark_channels(process: Any) -> None:
    """If the process is a Pool's or an executor's, tell its two queues what they carry."""
    target = getattr(process, "_target", None)
    name = f"{getattr(target, '__module__', '')}:{getattr(target, '__name__', '')}"
    for queue, substitute in zip(
        getattr(process, "_args", ()), _SUBSTITUTES.get(name, ()), strict=False
    ):
        if channel := pipes.channel_of(getattr(queue, "_writer", None)):
            channel.substitute = substitute


def _for_task(task: Any) -> OnFailure:
    return functools.partial(_failed_task, *task[:2])


def _for_result(result: Any) -> OnFailure:
    return functools.partial(_failed_result, *result[:2])


def _for_call(call: Any) -> OnFailure:
    return functools.partial(_failed_call, type(call), call.work_id)


def _for_call_result(result: Any) -> OnFailure:
    exit_pid = getattr(result, "exit_pid", None)
    return functools.partial(_failed_call_result, type(result), result.work_id, exit_pid)


def _failed_task(job: int, part: int, error: Exception) -> object:
    return job, part, _fail, (error,), {}


def _failed_result(job: int, part: int, error: Exception) -> object:
    return job, part, (False, error)


def _failed_call(kind: Any, work_id: int, error: Exception) -> object:
    return kind(work_id, _fail, (error,), {})


def _failed_call_result(kind: Any, work_id: int, exit_pid: int | None, error: Exception) -> object:
    result = kind(work_id, error)
    result.exit_pid = exit_pid
    return result


def _fail(error: Exception) -> NoReturn:
    raise error


# By the function that the process runs, whose first arguments are its tasks and its results.
_SUBSTITUTES = {
    "multiprocessing.pool:worker": (_for_task, _for_result),
    "torch.multiprocessing.pool:clean_worker": (_for_task, _for_result),
    "concurrent.futures.process:_process_worker": (_for_call, _for_call_result),
}
