"""Adding the cause to the errors that torch's loader iterators raise about their workers.

Classes are patched in place, because libraries keep references to them and subclass them.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils import pin_memory, signal_handling

from .._diagnosis import deaths, stalls
from .._diagnosis.watch import Watch
from .inbox import Inbox

_SEPARATOR = "\nshmpool: "


def install() -> None:
    stock_reset = dataloader._BaseDataLoaderIter._reset
    stock_check = signal_handling._error_if_any_worker_fails  # type: ignore[attr-defined]
    stock_pin_loop = pin_memory._pin_memory_loop

    @functools.wraps(stock_reset)
    def reset(self: Any, *args: Any, **kwargs: Any) -> None:
        """The one method that every kind of iterator calls before it first waits."""
        if inbox := _inbox_of(self):
            inbox.parked = functools.partial(_parked, weakref.ref(self))
            kind = type(self)
            if hasattr(kind, "_get_data") and not hasattr(kind._get_data, "explains"):
                kind._get_data = _explaining(kind._get_data)
        stock_reset(self, *args, **kwargs)

    def check_workers() -> None:
        """Torch's SIGCHLD handler calls this, wherever the trainer happens to be."""
        try:
            stock_check()
        except RuntimeError as error:
            with contextlib.suppress(Exception):
                _explain_death(error)
            raise

    @functools.wraps(stock_pin_loop)
    def pin_loop(in_queue: Any, *args: Any, **kwargs: Any) -> None:
        try:
            stock_pin_loop(in_queue, *args, **kwargs)
        except BaseException as error:
            if inbox := Inbox.of(in_queue):
                inbox.watch.pin_error = error
            raise

    dataloader._BaseDataLoaderIter._reset = reset  # type: ignore[method-assign]
    signal_handling._error_if_any_worker_fails = check_workers  # type: ignore[attr-defined]
    pin_memory._pin_memory_loop = pin_loop


def _inbox_of(iterator: object) -> Inbox | None:
    return Inbox.of(getattr(iterator, "_worker_result_queue", None))


def _parked(reference: Callable[[], Any]) -> list[int]:
    iterator = reference()
    if getattr(iterator, "_pin_memory", True):  # pinned batches have left the pool
        return []
    return [index for index, task in iterator._task_info.items() if len(task) > 1]


def _explaining(get_data: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_data)
    def explained(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return get_data(self, *args, **kwargs)
        except RuntimeError as error:
            with contextlib.suppress(Exception):
                _explain(self, error)
            raise

    explained.explains = True  # type: ignore[attr-defined]
    return explained


def _explain(iterator: Any, error: RuntimeError) -> None:
    inbox, text = _inbox_of(iterator), str(error)
    if inbox is None or _SEPARATOR in text:
        return
    watch = inbox.watch
    timed_out = text.startswith("DataLoader timed out")
    if watch.pin_error is not None and (timed_out or text.startswith("Pin memory thread")):
        error.__cause__ = watch.pin_error
        _append(
            error, f"the pin-memory thread died of {watch.pin_error!r}; its traceback is above."
        )
    elif timed_out:
        index = iterator._rcvd_idx
        task = iterator._task_info.get(index)
        _append(error, stalls.explain(watch, task[0] if task else None, index))
    else:
        _explain_death(error)


def _explain_death(error: RuntimeError) -> None:
    match = deaths.NOTICE.match(str(error))
    if match is None:
        return
    cause = error.__cause__
    if cause is not None and _SEPARATOR in str(cause):
        # The SIGCHLD handler saw the same death a moment ago. Say it once, at the end.
        words, explanation = str(cause).split(_SEPARATOR, 1)
        cause.args = (words,)
        _append(error, explanation)
    elif found := Watch.find(int(match[1])):
        _append(error, deaths.explain(*found))


def _append(error: BaseException, explanation: str) -> None:
    error.args = (f"{error}{_SEPARATOR}{explanation}",)
