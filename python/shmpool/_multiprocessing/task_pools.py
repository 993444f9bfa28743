"""A task whose arguments, result or exception cannot be received fails alone.

A `get` that raises would hang a Pool and break an executor. So their messages also say what the
receiver is to get if it cannot load them.
"""

import pickle
from collections.abc import Callable
from concurrent.futures import process as executors
from typing import Any, NamedTuple

from .._base import patching
from .._base.interrupts import is_interrupt
from .._base.patching import within
from .._codec import messages
from . import pipes

_executors: Any = executors  # for its private names

patching.relies_on(
    "queues",
    "multiprocessing.pool:worker#outqueue",
    *within(executors.__name__, ":_process_worker :_CallItem#work_id :_ResultItem#work_id"),
)
patching.relies_on("torch's Pool", "torch.multiprocessing.pool:clean_worker")


class Guard(NamedTuple):
    """Knows the items of one of a task pool's two pipes."""

    # The numbers by which the pool knows an item's task, and the exception that it carries.
    identify: Callable[[Any], tuple[tuple[Any, ...], Any]]
    fail: Callable[..., object]  # from an error and those numbers, an item that reports the error
    covers_all: bool  # an executor that cannot load an ordinary result breaks, as on stock

    def wrap(self, item: Any, data: bytes, has_blocks: bool) -> bytes:
        if item is None or type(item) is int:  # these end a process
            return data
        numbers, raised = self.identify(item)
        # Both kinds of pool send an exception together with the text of its traceback.
        traceback = getattr(raised, "tb", None) if type(raised).__module__ in _POOLS else None
        if not (self.covers_all or has_blocks or traceback):
            return data
        return pickle.dumps(messages.Call(_load, data, traceback, self.fail, *numbers))

    def failed(self, item: Any, error: Exception) -> object:
        return self.fail(error, *self.identify(item)[0])


def mark_channels(process: Any, target: str) -> None:
    """If the process is a Pool's or an executor's, tell its two queues what they carry."""
    if target not in GUARDS:
        return
    for queue, guard in zip(process._args, GUARDS[target], strict=False):
        if channel := pipes.channel_of(getattr(queue, "_writer", None)):
            channel.guard = guard


def _load(data: bytes, traceback: str | None, fail: Callable[..., object], *numbers: Any) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        if is_interrupt(error):
            raise
        return fail(error if traceback is None else _in_place_of(traceback, error), *numbers)


def _in_place_of(traceback: str, error: Exception) -> RuntimeError:
    return RuntimeError(
        f"shmpool could not unpickle the exception that a task raised ({error!r}). An exception's"
        " class must accept its `args` as arguments, or define __reduce__. The task failed with:\n"
        + traceback.strip('\n"')
    )


def _identify_task(task: Any) -> tuple[tuple[Any, ...], Any]:
    return task[:2], None


def _identify_result(result: Any) -> tuple[tuple[Any, ...], Any]:
    return result[:2], None if result[2][0] else result[2][1]


def _identify_call(call: Any) -> tuple[tuple[Any, ...], Any]:
    return (call.work_id,), None


def _identify_call_result(result: Any) -> tuple[tuple[Any, ...], Any]:
    return (result.work_id, getattr(result, "exit_pid", None)), result.exception


def _failed_task(error: Exception, job: int, part: int) -> object:
    return job, part, messages.fail, (error,), {}


def _failed_result(error: Exception, job: int, part: int) -> object:
    return job, part, (False, error)


def _failed_call(error: Exception, work_id: int) -> object:
    return _executors._CallItem(work_id, messages.fail, (error,), {})


def _failed_call_result(error: Exception, work_id: int, exit_pid: int | None) -> object:
    result = _executors._ResultItem(work_id, error)
    result.exit_pid = exit_pid
    return result


_POOLS = ("multiprocessing.pool", executors.__name__)
_OF_A_POOL = (
    Guard(_identify_task, _failed_task, covers_all=True),
    Guard(_identify_result, _failed_result, covers_all=True),
)
# By the function that the process runs, whose first arguments are its tasks and its results.
GUARDS = {
    "multiprocessing.pool:worker": _OF_A_POOL,
    "torch.multiprocessing.pool:clean_worker": _OF_A_POOL,
    "concurrent.futures.process:_process_worker": (
        Guard(_identify_call, _failed_call, covers_all=False),
        Guard(_identify_call_result, _failed_call_result, covers_all=False),
    ),
}
