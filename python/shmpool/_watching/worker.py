"""Watching a loader's worker from inside it."""

from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import IterableDataset, Subset

from .._base import _core
from .._base.activity import Activity
from .._diagnostics import activity
from .._diagnostics.epochs.meter import WorkerMeter
from .._diagnostics.failures import samples
from .._diagnostics.failures.stacks import Stacks
from .._loader.worker_config import WorkerConfig


class WorkerWatch:
    def __init__(self, stacks: Stacks | None, is_batched: bool) -> None:
        """There are no `stacks` if diagnosis is off."""
        self._stacks, self._is_batched = stacks, is_batched
        self._names_samples = self._follows_samples = False
        self._task: tuple[int, Any] | None = None  # a batch's number and its indices

    def load(self, worker_id: int) -> None:
        if self._stacks is not None:
            self._stacks.capture_start(worker_id)

    def join(self, config: WorkerConfig, worker_id: int, member: _core.Member) -> None:
        if self._stacks is not None:
            self._stacks.capture(worker_id)
            self._stacks.answer_requests(worker_id, config.pool, member)
        self._meter = WorkerMeter(member, config.settings, config.workers)
        self.switch, self.figures = self._meter.switch, self._meter.totals
        self._with_state = config.with_state

    def begin_reading(self, dataset: object) -> None:
        self._names_samples = not isinstance(dataset, IterableDataset)
        self._follows_samples = not self._names_samples or _reads_in_turn(dataset)

    def begin_task(self, task: Any) -> Any:
        if type(task) is tuple:
            self._meter.begin_batch(task[0])
            return task if self._stacks is None else self._follow(task)
        if task is None:  # the loader ends
            self._meter.switch(Activity.IDLE)
        else:
            self._meter.begin_epoch()
        return task

    def note_result(self, batch: object) -> None:
        """It adds to an exception which sample that came from. A failed start has none."""
        if isinstance(batch, ExceptionWrapper):
            if self._task is not None and self._names_samples:
                member = self._meter.member
                which = samples.name(*self._task, self._is_batched, member.position)
                where = activity.describe(member.activity)
                batch.exc_msg += f"shmpool: the worker was {where}, at {which}.\n"
        # It is known by its name, since libraries reload torch's module of workers.
        elif type(batch).__name__ == "_IterableDatasetStopIteration":
            self._meter.has_run_out = True

    def end(self) -> None:
        _core.ignore_stack_requests()

    def _follow(self, task: tuple[int, Any]) -> tuple[int, Any]:
        batch, request = task
        indices = request[0] if self._with_state else request
        self._task, meter = (batch, indices), self._meter
        if not self._is_batched:
            meter.indices = (indices,)
            return task
        meter.indices = indices if type(indices) is list else ()
        if not self._follows_samples or type(indices) is not list:
            return task
        followed = samples.TrackedIndices(indices)
        followed.member, followed.timer = meter.member, meter.sample_timer
        return batch, (followed, *request[1:]) if self._with_state else followed


def _reads_in_turn(dataset: Any) -> bool:
    """Whether only torch's code sees a batch's indices, and reads one sample after another."""
    if getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        dataset = dataset.dataset
    # A class's own __getattr__ is not called, since it may fail in any way.
    has_hook = hasattr(type(dataset), "__getattr__")
    return not has_hook and getattr(dataset, "__getitems__", None) is None
