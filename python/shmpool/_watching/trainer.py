"""Watching a loader from its trainer."""

import math
from collections.abc import Sequence
from time import monotonic
from typing import Any

from torch.utils.data import IterableDataset

from .._base.activity import Awaited
from .._base.patching import Function, patch
from .._diagnostics.epochs import trace
from .._diagnostics.epochs.account import Epochs
from .._diagnostics.failures import deaths, stalls
from .._diagnostics.failures.memory_warnings import MemoryWarnings
from .._diagnostics.failures.samples import LatestTasks
from .._diagnostics.failures.workers import WorkerGroup
from .._loader import registry, watchers
from .._loader.iterators import BASE
from .._loader.watchers import ATTRIBUTE
from .._loader.worker_config import WorkerConfig
from .._startup import start_errors
from .worker import WorkerWatch


@patch("loader", BASE + "._next_index")
def patch_next_index(self: Any, *, original: Function) -> Any:
    """Notes how long the sampler takes."""
    began = monotonic()
    try:
        return original(self)
    finally:
        if (watcher := getattr(self, ATTRIBUTE, None)) is not None:
            watcher.note_sampler(began)


@patch("loader", BASE + ".__next__")
def patch_next(self: Any, *, original: Function) -> Any:
    """Notes how long the loop waits."""
    watcher = getattr(self, ATTRIBUTE, None)
    return original(self) if watcher is None else watcher.epochs.next(original, self)


class LoaderWatch:
    """It does not refer to the iterator, whose deletion is what ends the workers."""

    def __init__(self, iterator: Any, loader: Any, began: float) -> None:
        self.epochs = epochs = Epochs(iterator, loader, began)
        self.note_sampler, self.note_arrival = epochs.note_sampler, epochs.note_arrival
        self.end_epoch = epochs.end
        self.due = math.inf

    def begin_session(self, iterator: Any, config: WorkerConfig) -> WorkerWatch:
        diagnose, dataset = config.settings.diagnose, iterator._dataset
        self.group = WorkerGroup(
            config.pool, config.number, diagnose, self.epochs, _pids_of_all_workers, dataset
        )
        most = 0 if isinstance(dataset, IterableDataset) else config.prefetch_factor + 1
        kinds = iterator._auto_collation, config.with_state
        self.group.tasks = [LatestTasks(most, *kinds) for _ in range(config.workers)]
        if diagnose:
            self._memory_warnings, self.due = MemoryWarnings(self.group), 0.0
        self._stalls = stalls.Watch(self.group)
        return WorkerWatch(self.group.stacks, iterator._auto_collation)

    def note_worker(self, worker_id: int, process: Any) -> None:
        self.group.add(worker_id, process)

    def note_task(self, worker_id: int, task: Any) -> None:
        self.group.tasks[worker_id].add(task)

    def note_long_wait(self) -> None:
        trace.flush()  # a job that hangs here will be killed

    def begin_epoch(self) -> None:
        self.epochs.begin(monotonic())
        self._stalls = stalls.Watch(self.group)

    def look(self, now: float, results: int, all_awaited: Sequence[Awaited]) -> None:
        if now >= self._memory_warnings.due:
            self._memory_warnings.check(now, is_warm=results > 3 * len(self.group.workers))
        self._stalls.look(now, all_awaited)
        self.due = self._stalls.due

    def explain_death(self, awaited: Awaited) -> str:
        (worker_id, owed), group = awaited, self.group
        code = group.workers[worker_id].exitcode
        words = deaths.explain(group, worker_id, code, owed)
        if code == 1 and group.is_new_interpreter(worker_id):
            words += start_errors.cure(words, group.has_begun(worker_id))
        return words

    def explain_timeout(self, all_awaited: Sequence[Awaited]) -> str:
        return stalls.explain(self.group, all_awaited)


def _pids_of_all_workers() -> list[int]:
    groups = [session.watcher.group for session in registry.sessions()]
    return [group.pid(worker_id) for group in groups for worker_id in list(group.workers)]


watchers.makers.append(LoaderWatch)
