"""What happens as a process starts: any child learns the strategy, and a worker gets the pool."""

import functools
import inspect
import os
from collections.abc import Callable
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Event
from typing import Any

from .. import _config, _core
from . import commands, fit
from .inbox import Inbox
from .outbox import Outbox

_LONGEST_SOCKET_PATH = 107


def install(
    is_on: Callable[[], bool],
    pool_for_loader: Callable[[], tuple[_core.Pool, _config.Settings]],
    bequest: Callable[[], object],
) -> None:
    stock_start = BaseProcess.start
    stock_address = connection.arbitrary_address  # type: ignore[attr-defined]

    @functools.wraps(stock_start)
    def start(process: Any) -> None:
        # With the process, because a forkserver misses later changes to the environment.
        process._config["shmpool"] = bequest()
        if is_on() and (call := _worker_call(process)):
            _connect(process, call, pool_for_loader)
        stock_start(process)

    def arbitrary_address(family: str) -> Any:
        """Torch passes descriptors over a socket in TMPDIR, whose path may be too long to bind."""
        address = stock_address(family)
        if is_on() and family == "AF_UNIX" and len(os.fsencode(address)) > _LONGEST_SOCKET_PATH:
            directory, name = os.path.split(address)
            return f"/proc/{os.getpid()}/fd/{_kept_open(directory)}/{name}"
        return address

    BaseProcess.start = start  # type: ignore[method-assign,assignment]
    connection.arbitrary_address = arbitrary_address  # type: ignore[attr-defined]


@functools.cache
def _kept_open(directory: str) -> int:
    return os.open(directory, os.O_PATH)


def _worker_call(process: Any) -> inspect.BoundArguments | None:
    """The arguments of a loader's worker, by name: their order differs between releases."""
    target: Any = getattr(process, "_target", None)
    if getattr(target, "__name__", None) != "_worker_loop":
        return None
    signature = inspect.signature(target)
    if not all(name in signature.parameters for name in fit.WORKER_ARGUMENTS):
        return None
    call = signature.bind(*process._args, **process._kwargs)
    queue, event = call.arguments["data_queue"], call.arguments["done_event"]
    return call if isinstance(queue, Queue) and isinstance(event, Event) else None


def _connect(
    process: Any,
    call: inspect.BoundArguments,
    pool_for_loader: Callable[[], tuple[_core.Pool, _config.Settings]],
) -> None:
    arguments = call.arguments
    queue, event, worker_id = (
        arguments[name] for name in ("data_queue", "done_event", "worker_id")
    )
    inbox = Inbox.of(queue)
    if inbox is None:
        pool, settings = pool_for_loader()
        inbox = Inbox(queue, pool, settings.directory, with_state="worker_state" in arguments)
    done = _Flag(event._flag)
    event.set, event.is_set = done.set, done.is_set
    inbox.watch.workers[worker_id] = process
    commands.shorten(arguments["index_queue"])
    outbox = Outbox(inbox.route, worker_id, done.is_set, arguments["init_fn"])
    arguments.update(data_queue=outbox, done_event=done, init_fn=outbox.start_worker)
    process._args, process._kwargs = call.args, call.kwargs


class _Flag:
    """An event without the lock, which a worker that is killed in ``is_set`` would leave taken."""

    def __init__(self, semaphore: Any) -> None:
        self._semaphore = semaphore

    def set(self) -> None:
        self._semaphore.release()

    def is_set(self) -> bool:
        return not self._semaphore._semlock._is_zero()
