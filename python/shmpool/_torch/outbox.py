"""The worker's end of the loader lane, which stands in for its result queue."""

import dataclasses
import os
import pickle
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

from torch._utils import ExceptionWrapper

from .. import _core, _descriptor, _errors, _pool
from .._diagnosis.stacks import Stacks
from .._transport import channel, codec

_LONGEST_TRACEBACK = channel.MAX_RECORD // 5  # characters, of up to four bytes


@dataclasses.dataclass
class Route:
    """What a loader's trainer and workers share."""

    pool: Any  # a Pool; in a spawned worker, its Descriptor until the worker starts
    directory: str | None
    writer: _descriptor.Descriptor
    stacks: Stacks
    slots: Any  # the stock queue's semaphore, so that its qsize() stays true
    with_state: bool  # torchdata's results are (batch, worker_id, state)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "pool": reduction.DupFd(self.pool.fileno())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, pool=_descriptor.receive(state["pool"]))


class Outbox:
    """Pickles and sends on the worker's own thread.

    Stock torch does so on a daemon thread, where an error never reaches the trainer, and which
    aborts the worker if it is inside torch when the interpreter exits.

    A record is ``(index, worker_id, handle, body, used_bytes)``. A failure has no handle, and
    needs no room in the pool.
    """

    def __init__(
        self,
        route: Route,
        worker_id: int,
        is_done: Callable[[], bool],
        init_fn: Callable[[int], None] | None,
    ) -> None:
        self._route = route
        self._worker_id = worker_id
        self._is_done = is_done
        self._init_fn = init_fn
        self._parent = 0

    def start_worker(self, worker_id: int) -> None:
        """Run as the worker's ``init_fn``, whose errors torch delivers as the first batch."""
        route = self._route
        self._parent = os.getppid()
        route.stacks.capture(worker_id)  # torch has just installed its own signal handlers
        if isinstance(route.pool, _descriptor.Descriptor):
            try:
                route.pool = _core.Pool.attach(_pool.memory(), route.pool.fd)
            except _core.Shortage as shortage:
                raise _errors.no_room(shortage, "add a worker to the pool", 0) from None
        _pool.serve(route.pool, route.directory)
        if self._init_fn is not None:
            self._init_fn(worker_id)

    def put(self, item: tuple[Any, Any]) -> None:
        key, result = item
        index = key if isinstance(key, int) else None  # else the worker is answering a command
        batch = result[0] if self._route.with_state and index is not None else result
        if isinstance(batch, ExceptionWrapper):
            fields = self._failure(batch)
        else:
            try:
                fields = (*codec.pack(self._route.pool, item), 0)
            except Exception:
                where = f"while DataLoader worker process {self._worker_id} was sending a batch"
                fields = self._failure(ExceptionWrapper(where=where))
        record = pickle.dumps((index, self._worker_id, *fields))
        self._route.slots.acquire()
        while not channel.send(self._route.writer, record, patience=0.1):
            if self._is_done() or os.getppid() != self._parent:
                return

    def close(self) -> None:
        """Nothing is ever buffered, so there is nothing to flush or to abandon."""

    cancel_join_thread = close

    def _failure(self, failure: ExceptionWrapper) -> tuple[bytes | None, bytes, int]:
        text, half = failure.exc_msg, _LONGEST_TRACEBACK // 2
        if len(text) > _LONGEST_TRACEBACK:
            failure.exc_msg = f"{text[:half]}\n  [...]\n{text[-half:]}"
        used = 0
        if failure.exc_type is _errors.OutOfSharedMemoryError and _pool.serving is not None:
            used = _pool.stats().used_bytes
        try:
            return None, pickle.dumps(failure), used
        except Exception:  # a class defined inside a function; the text still names it
            failure.exc_type = RuntimeError
            return None, pickle.dumps(failure), used
