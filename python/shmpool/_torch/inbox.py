"""The trainer's end of the loader lane, which takes over the loader's result queue."""

import collections
import contextlib
import math
import pickle
import queue
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch._utils import ExceptionWrapper

from .. import _core, _errors, _pool
from .._diagnosis import deaths, pressure
from .._diagnosis.watch import Watch
from .._transport import channel, codec
from .outbox import Route

_WAKE = b"\0"


class Inbox:
    def __init__(
        self, stock: Any, pool: _core.Pool, directory: str | None, with_state: bool
    ) -> None:
        self._reader, writer = channel.open_channel()
        self.watch = Watch(pool)
        self.route = Route(pool, directory, writer, self.watch.stacks, stock._sem, with_state)
        # The indices of batches that came out of turn, which the loader is keeping for later.
        self.parked: Callable[[], Iterable[int]] = tuple
        self._sizes: collections.deque[tuple[int, int]] = collections.deque(maxlen=4096)
        self._own: collections.deque[Any] = collections.deque()
        stock.get, stock.put, stock._shmpool_inbox = self.get, self.put, self

    @staticmethod
    def of(stock: object) -> "Inbox | None":
        return getattr(stock, "_shmpool_inbox", None)

    def put(self, item: object) -> None:
        """The trainer's own message, which wakes the pin-memory thread."""
        self._own.append(item)
        channel.send(self.route.writer, _WAKE, patience=0)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        patience = 0 if not block else math.inf if timeout is None else timeout
        deadline = time.monotonic() + patience
        while not self._own:
            pressure.check(self.watch)
            record = channel.receive(self._reader, min(patience, pressure.INTERVAL))
            if record is not None and record != _WAKE:
                self.route.slots.release()
                # A stale handle's sender has died, which the loader finds and reports.
                with contextlib.suppress(_core.StaleHandle):
                    return self._open(*pickle.loads(record))
            patience = deadline - time.monotonic()
            if patience <= 0:
                raise queue.Empty
        return self._own.popleft()

    def _open(
        self, index: int | None, worker_id: int, handle: bytes | None, body: bytes, used: int
    ) -> Any:
        """A batch never raises here: that would end the pin-memory thread and hide the cause."""
        try:
            if handle is not None:
                item, size = codec.unpack(self.route.pool.receive(handle), body)
                if index is not None:
                    self._sizes.append((index, size))
                return item
            failure = pickle.loads(body)
        except Exception as error:
            # Torch's SIGCHLD handler raises wherever the trainer is, and that may be here.
            if isinstance(error, _core.StaleHandle) or deaths.NOTICE.match(str(error)):
                raise
            failure = ExceptionWrapper(
                where=f"while receiving a batch from DataLoader worker process {worker_id}"
            )
        if failure.exc_type is _errors.OutOfSharedMemoryError and _pool.REQUEST in failure.exc_msg:
            failure = _Refusal(failure, lambda: self._account_for(used))
        if index is None:
            failure.reraise()
        return index, (failure, worker_id, None) if self.route.with_state else failure

    def _account_for(self, used: int) -> str:
        sizes = dict(self._sizes.copy())
        parked = sum(sizes.get(index, 0) for index in self.parked())
        held = max(0, self.route.pool.received_bytes() - parked)
        batch = max(sizes.values(), default=0)
        return _errors.who_filled_the_pool(held, max(0, used - held), batch)


class _Refusal(ExceptionWrapper):
    """Finished only when its turn comes, for by then it is plain which batches the program kept."""

    def __init__(self, failure: ExceptionWrapper, account: Callable[[], str]) -> None:
        vars(self).update(vars(failure))
        self._account = account

    def reraise(self) -> NoReturn:
        raise _errors.OutOfSharedMemoryError(
            f"Caught OutOfSharedMemoryError {self.where}.\nOriginal {self.exc_msg}{self._account()}"
        )
