"""The figures of a loader's epochs, and the report that ``SHMPOOL_LOG`` makes of them."""

import time

import psutil

from .. import _log
from .._errors import amount, ignoring
from .._runtime import runtime
from . import advice, usage
from .activity import Cost
from .figures import Figures
from .watch import Watch

_SHORT_EPOCH = 1.0  # seconds; shorter ones are summed up, until they come to
_ENOUGH_SHORT_EPOCHS = 10.0


class _Unreported(dict[tuple[str, int], Figures]):
    """Short epochs, by the dataset's name and the number of workers."""

    def __init__(self) -> None:
        self.running: set[EpochLog] = set()
        _log.at_exit(self.flush, priority=1)

    def flush(self) -> None:
        for log in list(self.running):
            log.end()
        while self:
            _log.info(report(self.pop(next(iter(self)))))


class UnusedPoolNotice:
    """For a process that has run a loader without workers. A launcher or a helper stays silent."""

    def __init__(self) -> None:
        _log.at_exit(self._log_if_unused, priority=1)

    @staticmethod
    def _log_if_unused() -> None:
        with ignoring(ValueError, OSError):
            pools = filter(None, (runtime.batch_pool, runtime.sharing_pool))
            if runtime.settings().log and not any(pool.stats().allocations for pool in pools):
                _log.info(
                    "the pool was never used: a loader with num_workers=0 has nothing to send, and"
                    " no other tensor was shared"
                )


class EpochLog:
    def __init__(self, watch: Watch, dataset: object) -> None:
        self._watch, self._name = watch, type(dataset).__name__
        self._cpu_so_far: dict[int, tuple[float, float]] = {}
        self._figures: Figures | None = None
        self._began = self._last_call = self._trainer_cpu = 0.0

    def begin(self, now: float) -> None:
        self.end()
        self._figures = Figures(self._name)
        runtime.part(_Unreported).running.add(self)
        self._began = self._last_call = now
        self._trainer_cpu = time.process_time()

    def note_cost(self, worker_id: int, cost: Cost) -> None:
        if self._figures is not None:
            self._figures.add_cost(worker_id, cost)

    def note_request(self, now: float) -> None:
        self._last_call = now

    def note_batch(self, began: float, now: float) -> None:
        if (figures := self._figures) is not None:
            if figures.batches == 0:
                figures.startup = now - self._began
            else:
                figures.waited += now - began
            figures.batches += 1
            self._last_call = now

    def end(self) -> None:
        """This may come long after an epoch was left early, so it lasted until its last call."""
        figures, self._figures = self._figures, None
        runtime.part(_Unreported).running.discard(self)
        if figures is None or figures.batches == 0:
            return
        figures.seconds = self._last_call - self._began
        figures.trainer_cpu = time.process_time() - self._trainer_cpu
        figures.workers = len(self._watch.workers)
        figures.private_bytes = sum(usage.private_memory(self._watch.workers.values()))
        for worker_id, worker in self._watch.workers.items():
            with ignoring(psutil.Error):
                times = psutil.Process(worker.pid).cpu_times()
                user, system = self._cpu_so_far.get(worker_id, (0, 0))
                figures.user_cpu += times.user - user
                figures.system_cpu += times.system - system
                self._cpu_so_far[worker_id] = times.user, times.system
        unreported, key = runtime.part(_Unreported), (self._name, figures.workers)
        if figures.seconds < _SHORT_EPOCH:
            figures = unreported[key] = figures + unreported[key] if key in unreported else figures
            if figures.seconds < _ENOUGH_SHORT_EPOCHS:
                return
            del unreported[key]
        _log.info(report(figures))


def report(figures: Figures) -> str:
    epochs = "an epoch" if figures.epochs == 1 else f"{figures.epochs} short epochs"
    waited = (figures.startup + figures.waited) / figures.seconds
    lines = [
        f"{epochs} of {figures.name}: {figures.batches} batches in {figures.seconds:.1f} s,"
        f" {figures.batches / figures.seconds:.1f} a second; the loop waited for data"
        f" {waited:.0%} of the time",
        f"{figures.workers} worker(s): dataset {figures.dataset:.1f} s, collate"
        f" {figures.collate:.1f} s, sending {figures.sending:.1f} s; CPU {figures.user_cpu:.1f} s"
        f" user, {figures.system_cpu:.1f} s system; private memory {amount(figures.private_bytes)}",
        f"sent {amount(figures.uncopied_bytes)} uncopied, {amount(figures.copied_bytes)} copied,"
        f" {amount(figures.pickled_bytes)} pickled",
    ]
    if (words := advice.for_epoch(figures)) is not None:
        lines.append(f"advice: {words}")
    return "\n  ".join(lines)
