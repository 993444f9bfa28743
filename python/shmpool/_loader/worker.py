"""A loader's worker: torch's own loop, run with stand-ins for its queues and its callbacks."""

import queue
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import get_worker_info

from .._base import _core
from .._base.activity import Activity
from .._base.descriptors import Descriptor
from .._base.interrupts import INTERRUPTED, ignoring
from .._base.runtime import runtime
from . import protocol
from .sender import BatchSender
from .watchers import WorkerWatcher
from .worker_config import WorkerConfig


def start_early(config: WorkerConfig, watcher: WorkerWatcher, worker_id: int) -> None:
    """Runs before a spawned worker unpickles its dataset, which may fail or outlast the trainer."""
    watcher.load(worker_id)
    # The worker tries again once it can send the error.
    with ignoring(OSError, RuntimeError):
        _serve(config, watcher, worker_id)
        stock = sys.excepthook
        # A trainer that dies leaves the dataset's pickle cut short, which is not worth a word.
        sys.excepthook = lambda *failure: (
            stock(*failure) if config.pool.process_lives(config.trainer) else None
        )


def _serve(config: WorkerConfig, watcher: WorkerWatcher, worker_id: int) -> _core.Member:
    """Join the pool. From then on, this process ends soon after the trainer."""
    if isinstance(config.pool, Descriptor):
        config.pool = _core.Pool.attach(runtime.headroom(), config.pool.fd)
    member: _core.Member = config.pool.serve(config.trainer, config.number, worker_id)
    watcher.join(config, worker_id, member)
    return member


def run(
    config: WorkerConfig,
    watcher: WorkerWatcher,
    loop: Callable[..., None],
    arguments: dict[str, Any],
) -> None:
    """The target of the worker's process. `arguments` are the loop's, by name."""
    worker = _Worker(config, watcher, arguments)
    arguments.update(
        collate_fn=worker.collate,
        data_queue=worker.sender,
        done_event=config.done,
        index_queue=worker,
        init_fn=worker.start,
    )
    try:
        loop(**arguments)
    except KeyboardInterrupt:
        worker.is_interrupted = True
    finally:
        watcher.end()
    if worker.is_interrupted and not config.done.is_set():
        raise SystemExit(INTERRUPTED)


class _Worker:
    """It is also the stand-in for the queue of indices."""

    def __init__(
        self, config: WorkerConfig, watcher: WorkerWatcher, arguments: dict[str, Any]
    ) -> None:
        self.config, self._watcher = config, watcher
        self._collate_fn, self._init_fn = arguments["collate_fn"], arguments["init_fn"]
        self._indices = arguments["index_queue"]
        self._has_indices = protocol.Readiness(self._indices._reader.fileno())
        self._has_started = self.is_interrupted = False
        self.sender = BatchSender(config, arguments["worker_id"], watcher, self._must_stop)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            # A persistent worker sits a Ctrl-C out, so that a trainer which catches it can go on.
            is_persistent = arguments.get("persistent_workers")
            signal.signal(signal.SIGINT, (lambda *_: None) if is_persistent else self._interrupt)

    def start(self, worker_id: int) -> None:
        """Run as the worker's ``init_fn``, whose errors torch delivers as the first batch."""
        try:
            config, headroom = self.config, runtime.headroom()
            self._join(worker_id)
        except Exception:
            where = f"in DataLoader worker process {worker_id}"
            self.sender.start_failure = ExceptionWrapper(where=where)
            raise
        self._has_started = True
        for remark in _core.start_worker_memory(headroom, config.settings.worker_cache):
            self._log(remark)
        if self._init_fn is not None:
            self._init_fn(worker_id)
        self._watcher.begin_reading(getattr(get_worker_info(), "dataset", None))

    def collate(self, samples: Any) -> Any:
        return self.sender.collate(self._collate_fn, samples)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not self._has_started:
            return self._indices.get(block, timeout)
        self.sender.flush()
        if not self._has_indices.within(0):
            self._watcher.switch(Activity.IDLE)
            self._wait(time.monotonic() + (timeout or 0) if timeout or not block else None)
        task = self._indices.get()
        if type(task) is tuple:
            _core.end_batch()
        return self._watcher.begin_task(task)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._indices, name)

    def _log(self, remark: str) -> None:
        if self.config.settings.log:
            self.sender.remark(remark)

    def _join(self, worker_id: int) -> None:
        config = self.config
        # Torch has just installed handlers. Its one for SIGTERM would hide that signal's name.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.sender.member = _serve(config, self._watcher, worker_id)
        self.sender.role = runtime.become_worker(config.pool, config.settings.directory)

    def _wait(self, deadline: float | None) -> None:
        while not self._has_indices.within(0.5):
            if not self._trainer_lives():
                raise SystemExit(0)
            if deadline is not None and time.monotonic() >= deadline:
                raise queue.Empty

    def _trainer_lives(self) -> bool:
        return not self._has_started or bool(self.config.pool.process_lives(self.config.trainer))

    def _must_stop(self) -> bool:
        return self.config.done.is_set() or not self._trainer_lives()

    def _interrupt(self, *_: object) -> None:
        self.is_interrupted = True
        raise KeyboardInterrupt
