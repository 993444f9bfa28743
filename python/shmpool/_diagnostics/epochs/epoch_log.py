"""The reports that ``SHMPOOL_LOG`` writes on epochs."""

import os

from ..._base import log
from ..._base.errors import amount
from ..._base.interrupts import ignoring
from ..._base.runtime import runtime
from . import advice
from .figures import Figures

FIRST_RUNNING_REPORT = 60.0  # seconds into an epoch; each later one comes at twice the age
SHORT_EPOCH = 1.0  # seconds; shorter ones are summed up, until they come to
ENOUGH_SHORT_EPOCHS = 10.0

# By the dataset's name and the number of workers.
_short_epochs: dict[tuple[str, int], Figures] = {}
os.register_at_fork(after_in_child=_short_epochs.clear)


def add(figures: Figures) -> None:
    """For an epoch that has ended."""
    key = figures.name, figures.report.workers
    if figures.report.seconds < SHORT_EPOCH:
        if (earlier := _short_epochs.pop(key, None)) is not None:
            figures += earlier
        if figures.report.seconds < ENOUGH_SHORT_EPOCHS:
            _short_epochs[key] = figures
            return
    write(figures)


def flush() -> None:
    while _short_epochs:
        write(_short_epochs.pop(next(iter(_short_epochs))))


def write(figures: Figures, is_running: bool = False) -> None:
    report = figures.report
    what = "an epoch" if figures.epochs == 1 else f"{figures.epochs} short epochs"
    lines = [
        f"{what} of {figures.name}{', still running' * is_running}: {report.batches} batches in"
        f" {report.seconds:.1f} s, {report.batches / report.seconds:.1f} a second; the loop waited"
        f" for data {report.waited_seconds / report.seconds:.0%} of the time",
        f"first batch {report.first_batch_seconds:.2f} s, sampler {report.sampler_seconds:.2f} s",
    ]
    if report.workers:
        index = "" if report.slowest_sample is None else f" (index {report.slowest_sample!r})"
        lines[1] += f", slowest sample {report.slowest_sample_seconds:.3f} s{index}"
        lines += [
            f"{report.workers} worker(s): dataset {report.dataset_seconds:.1f} s, collate"
            f" {report.collate_seconds:.1f} s, sending {report.sending_seconds:.1f} s; CPU"
            f" {report.user_cpu_seconds:.1f} s user, {report.system_cpu_seconds:.1f} s system;"
            f" private memory {amount(report.private_bytes)}",
            f"starting took {report.start_seconds:.2f} s; waits: {report.core_wait_seconds:.1f} s"
            f" for cores, {report.held_back_seconds:.1f} s for room in the pool",
            f"sent {amount(report.uncopied_bytes)} uncopied, {amount(report.copied_bytes)} copied,"
            f" {amount(report.pickled_bytes)} pickled",
        ]
    if (words := advice.for_epoch(figures)) is not None:
        lines.append(f"advice: {words}")
    log.info("\n  ".join(lines))


def say_if_pool_is_unused() -> None:
    """For a process that has run a loader without workers. A launcher or a helper stays silent."""
    with ignoring(ValueError, OSError):
        pools = filter(None, (runtime.batch_pool, runtime.sharing_pool))
        if not any(pool.stats().allocations for pool in pools):
            log.info(
                "the pool was never used: a loader with num_workers=0 has nothing to send, and"
                " no other tensor was shared"
            )
