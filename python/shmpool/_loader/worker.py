"""A loader's worker: torch's own loop, run with stand-ins for its queues and its callbacks."""

import queue
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import IterableDataset, Subset, get_worker_info

from .._base import _core
from .._base.descriptors import Descriptor
from .._base.interrupts import ignoring
from .._base.runtime import runtime
from .._diagnostics import activity
from .._diagnostics.activity import Activity
from .._diagnostics.epochs.meter import WorkerMeter
from .._diagnostics.failures import deaths, samples
from . import protocol
from .sender import BatchSender
from .worker_config import WorkerConfig


class EarlyStart:
    """Unpickled before a spawned worker's dataset, which may fail, or outlast the trainer."""

    def __init__(self, config: WorkerConfig, worker_id: int) -> None:
        self.config, self.worker_id = config, worker_id

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        config = self.config
        if config.stacks is not None:
            config.stacks.capture_start(self.worker_id)
        # The worker tries again once it can send the error.
        with ignoring(OSError, RuntimeError):
            _serve(config, self.worker_id)
            stock = sys.excepthook
            # A trainer that dies leaves the dataset's pickle cut short, which is not worth a word.
            sys.excepthook = lambda *failure: (
                stock(*failure) if config.pool.process_lives(config.trainer) else None
            )


def _serve(config: WorkerConfig, worker_id: int) -> WorkerMeter:
    """Join the pool. From then on, this process ends soon after the trainer."""
    if isinstance(config.pool, Descriptor):
        config.pool = _core.Pool.attach(runtime.headroom(), config.pool.fd)
    member = config.pool.serve(config.trainer, config.number, worker_id)
    if config.stacks is not None:
        config.stacks.answer_requests(worker_id, config.pool, member)
    return WorkerMeter(member, config.settings, config.workers)


def run(config: WorkerConfig, loop: Callable[..., None], arguments: dict[str, Any]) -> None:
    """The target of the worker's process. `arguments` are the loop's, by name."""
    worker = _Worker(config, arguments)
    arguments.update(
        collate_fn=worker.collate,
        data_queue=_Results(worker),
        done_event=config.done,
        index_queue=worker,
        init_fn=worker.start,
    )
    try:
        loop(**arguments)
    except KeyboardInterrupt:
        worker.is_interrupted = True
    finally:
        _core.ignore_stack_requests()
    if worker.is_interrupted and not config.done.is_set():
        raise SystemExit(deaths.INTERRUPTED)


class _Results:
    """Stands in for the queue of results. It adds to an exception which sample it came from."""

    def __init__(self, worker: "_Worker") -> None:
        self._worker, self._sender = worker, worker.sender
        self._with_state = worker.config.with_state

    def put(self, item: tuple[Any, Any]) -> None:
        key, result = item
        if type(key) is int:
            batch = result[0] if self._with_state else result
            if isinstance(batch, ExceptionWrapper):
                self._worker.blame(batch)
            # It is known by its name, since libraries reload torch's module of workers.
            elif type(batch).__name__ == "_IterableDatasetStopIteration":
                self._worker.note_end_of_stream()
        self._sender.put(item)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sender, name)


class _Worker:
    """It is also the stand-in for the queue of indices."""

    def __init__(self, config: WorkerConfig, arguments: dict[str, Any]) -> None:
        self.config = config
        self._is_batched = arguments.get("auto_collation", False)
        self._names_samples = self._follows_samples = False
        self._task: tuple[int, Any] | None = None  # a batch's number and its indices
        self._collate_fn, self._init_fn = arguments["collate_fn"], arguments["init_fn"]
        self._indices = arguments["index_queue"]
        self._has_indices = protocol.Readiness(self._indices._reader.fileno())
        self._has_started = self.is_interrupted = False
        self.sender = BatchSender(config, arguments["worker_id"], self._must_stop)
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
        dataset = getattr(get_worker_info(), "dataset", None)
        self._names_samples = not isinstance(dataset, IterableDataset)
        if config.settings.diagnose and self._is_batched:
            self._follows_samples = not self._names_samples or _reads_in_turn(dataset)

    def collate(self, samples: Any) -> Any:
        return self.sender.collate(self._collate_fn, samples)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not self._has_started:
            return self._indices.get(block, timeout)
        self.sender.flush()
        meter = self.sender.meter
        if not self._has_indices.within(0):
            meter.switch(Activity.IDLE)
            self._wait(time.monotonic() + (timeout or 0) if timeout or not block else None)
        task = self._indices.get()
        if type(task) is tuple:
            _core.end_batch()
            meter.begin_batch(task[0])
            return self._follow(task) if self.config.settings.diagnose else task
        if task is None:  # the loader ends
            meter.switch(Activity.IDLE)
        else:
            meter.begin_epoch()
        return task

    def blame(self, failure: ExceptionWrapper) -> None:
        """What failed as the worker started is delivered in a batch's place, but has no sample."""
        if self._task is not None and self._names_samples:
            member = self.sender.meter.member
            which = samples.name(*self._task, self._is_batched, member.position)
            where = activity.describe(member.activity)
            failure.exc_msg += f"shmpool: the worker was {where}, at {which}.\n"

    def note_end_of_stream(self) -> None:
        if self._has_started:
            self.sender.meter.has_run_out = True

    def _follow(self, task: tuple[int, Any]) -> tuple[int, Any]:
        batch, request = task
        indices = request[0] if self.config.with_state else request
        self._task = batch, indices
        meter = self.sender.meter
        if not self._is_batched:
            meter.indices = (indices,)
        else:
            meter.indices = indices if type(indices) is list else ()
        if not self._follows_samples or type(indices) is not list:
            return task
        followed = samples.TrackedIndices(indices)
        followed.member, followed.timer = meter.member, meter.sample_timer
        return batch, (followed, *request[1:]) if self.config.with_state else followed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._indices, name)

    def _log(self, remark: str) -> None:
        if self.config.settings.log:
            self.sender.remark(remark)

    def _join(self, worker_id: int) -> None:
        config = self.config
        # Torch has just installed handlers. Its one for SIGTERM would hide that signal's name.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if config.stacks is not None:
            config.stacks.capture(worker_id)
        self.sender.meter = _serve(config, worker_id)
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


def _reads_in_turn(dataset: Any) -> bool:
    """Whether only torch's code sees a batch's indices, and reads one sample after another."""
    if getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        dataset = dataset.dataset
    # A class's own __getattr__ is not called, since it may fail in any way.
    has_hook = hasattr(type(dataset), "__getattr__")
    return not has_hook and getattr(dataset, "__getitems__", None) is None
