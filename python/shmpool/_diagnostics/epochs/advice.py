"""The one thing most worth changing about a loader.

There is one rule: split the loop's wait by where it came from, and name the largest part.
"""

import math
import statistics
from collections.abc import Callable

from ..._base.errors import amount
from .capacity import Capacity
from .figures import Figures

_NOTABLE_SHARE = 0.05  # of the epoch, for the whole wait
_NOTABLE_SECONDS = 0.1  # for its largest part
_LARGE_PICKLE = 256 << 10  # bytes a batch
_OVERHEAD = 0.002  # seconds, the most that it takes to ask for a small batch and to get it
_WORTH_A_WORKER = 0.0003  # seconds to make a batch; a quicker one takes as long to hand over
_FEWEST_BATCHES = 10  # from which to conclude that workers are spare

_Cause = Callable[[Figures], str]


def for_epoch(figures: Figures) -> str | None:
    if not figures.report.batches:
        return None
    parts = _split_wait(figures)
    if sum(parts.values()) < _NOTABLE_SHARE * figures.report.seconds:
        return _spare_workers(figures)
    largest = max(parts, key=parts.__getitem__)
    return largest(figures) if parts[largest] >= _NOTABLE_SECONDS else None


def _split_wait(figures: Figures) -> dict[_Cause, float]:
    """Each cause in turn takes as much of the wait as it can explain."""
    report, parts = figures.report, {}
    left = report.waited_seconds

    def take(cause: _Cause, seconds: float) -> None:
        nonlocal left
        parts[cause] = max(0.0, min(seconds, left))
        left -= parts[cause]

    take(_sampler, report.sampler_seconds)
    if report.workers == 0:
        take(_no_workers, left)
    if not figures.work_seconds:
        return parts
    take(_startup, figures.startup_seconds)
    if figures.is_persistent:
        del parts[_startup]  # it will not come again

    # The loop waits for as much of the workers' work as its own time does not hide.
    hidden = report.seconds - report.waited_seconds + report.sampler_seconds
    busiest, most, typical = _busiest_worker(figures)
    if figures.empty_workers:
        take(_empty_workers, most - hidden)
    else:
        stages = {
            _dataset: report.dataset_seconds - figures.outlier_seconds,
            _collate: report.collate_seconds,
            _sending: report.sending_seconds,
        }
        stages[_dataset] -= figures.warmup_seconds * len(figures.work_seconds)
        stage = max(stages, key=stages.__getitem__)
        # A worker lags only for what it reads, and may have one batch more than the others.
        lag = max(0.0, most - most / figures.batches[busiest] - typical) if stage is _dataset else 0
        take(_laggard, min(lag, most - hidden))
        take(stage, most - lag - hidden)

    take(_outliers, figures.outlier_seconds)
    take(_first_batch, figures.first_wait_seconds - figures.startup_seconds)
    take(_full_pool, report.held_back_seconds)
    take(_receiving, figures.receiving_seconds + _OVERHEAD * report.batches)
    take(_uneven_batches, left)
    return parts


def _busiest_worker(figures: Figures) -> tuple[int, float, float]:
    """Its id, its seconds of work, and those of a typical worker."""
    work = figures.work_seconds
    busiest = max(work, key=work.__getitem__)
    return busiest, work[busiest], statistics.median_low(work.values())


def _sampler(figures: Figures) -> str:
    return (
        f"make the sampler faster. It took {figures.report.sampler_seconds:.2f} s of the loop's"
        f" wait of {figures.report.waited_seconds:.2f} s. It runs in the loop's own thread, so"
        " more workers would not help."
    )


def _no_workers(figures: Figures) -> str:
    report = figures.report
    loading = report.waited_seconds - report.sampler_seconds
    if loading < _WORTH_A_WORKER * report.batches:
        return "use larger batches. These are too quick to make for workers to gain anything."
    # Whose the trainer's CPU time was is not known, so the loading is taken to have had its share.
    cpu = figures.trainer_cpu_seconds * loading / report.seconds
    capacity = Capacity(figures)
    count = max(1, capacity.workers_to_try(loading, cpu))
    return (
        f"try num_workers={count}. With no workers, the loop itself spent {loading:.2f} s of"
        f" {report.seconds:.2f} s loading its batches.{capacity.caveats(loading, cpu)}"
    )


def _startup(figures: Figures) -> str:
    startup, warmup = figures.startup_seconds, figures.warmup_seconds
    detail = ", mostly in each one's first sample," if warmup > startup / 2 else ","
    return (
        f"set persistent_workers=True. Starting the workers took {startup:.2f} s of"
        f" {figures.report.seconds:.2f} s{detail} and is repeated for each epoch. The catch is that"
        " workers then miss the changes that the trainer makes to the dataset between epochs."
    )


def _empty_workers(figures: Figures) -> str:
    empty, workers = figures.empty_workers, figures.report.workers
    return (
        f"split the stream into at least {workers} shards. {empty} of {workers} workers got no"
        f" data, so num_workers={workers - empty} would be as fast as this."
    )


def _laggard(figures: Figures) -> str:
    worker, most, typical = _busiest_worker(figures)
    times = f"worked for {most:.2f} s, where a typical worker was done in {typical:.2f} s"
    if figures.is_stream or figures.report.slowest_sample is not None:
        return f"worker {worker} lags. It {times}. Look at what it reads, or set in_order=False."
    return (  # under __getitems__, a batch with one slow sample looks like a slow batch
        f"look at the slowest samples, which took up to {figures.report.slowest_sample_seconds:.2f}"
        f" s with their batch. Worker {worker} {times}. If that stays so when the samples are"
        " shuffled, the worker itself is slow."
    )


def _dataset(figures: Figures) -> str:
    capacity, share = Capacity(figures), _share(figures, figures.report.dataset_seconds)
    return f"{capacity.remedy()} The dataset took {share} of the workers' time."


def _collate(figures: Figures) -> str:
    share = _share(figures, figures.report.collate_seconds)
    return f"make collate_fn faster. It took {share} of the workers' time."


def _sending(figures: Figures) -> str:
    share = _share(figures, figures.report.sending_seconds)
    return f"{_cheaper_batches(figures)} Sending took {share} of the workers' time."


def _receiving(figures: Figures) -> str:
    return f"{_cheaper_batches(figures)} The loop's wait went into receiving them."


def _cheaper_batches(figures: Figures) -> str:
    report, batches = figures.report, sum(figures.batches.values())
    if (pickled := report.pickled_bytes / batches) >= _LARGE_PICKLE:
        return (
            "return tensors or large numpy arrays in place of bytes, images, small arrays or lists."
            f" {amount(pickled)} of each batch is pickled, which costs several times as much."
        )
    if (copied := report.copied_bytes / batches) >= 4 * _LARGE_PICKLE:
        return (
            "build each batch in collate_fn, and keep no reference to it."
            f" {amount(copied)} of each batch is copied into the pool."
        )
    return (
        "use larger batches of fewer objects, or try num_workers=0. The batches cost more to"
        " hand over than to make."
    )


def _outliers(figures: Figures) -> str:
    report = figures.report
    which = "" if report.slowest_sample is None else f", sample {report.slowest_sample!r},"
    return (
        f"look at the slowest samples. The slowest{which} took"
        f" {report.slowest_sample_seconds:.2f} s, and such outliers took"
        f" {figures.outlier_seconds:.2f} s in all. A larger prefetch_factor, or in_order=False,"
        " lets the other workers go on meanwhile."
    )


def _first_batch(figures: Figures) -> str:
    return (
        "make the epochs longer, or call iter(loader) before the epoch is due. The loop waited"
        " mostly for each epoch's first batch, for"
        f" {figures.first_wait_seconds / figures.epochs:.2f} s, and more workers would not bring"
        " that one sooner."
    )


def _full_pool(figures: Figures) -> str:
    size = f", so that the pool can have {amount(figures.need)}" if figures.need else ""
    return f"raise max_size or the memory limit{size}. Workers waited for room in the pool."


def _uneven_batches(_: Figures) -> str:
    return (
        "raise prefetch_factor. The workers keep up on average, but the batches come unevenly."
        " If twice as much is no faster, the loop waits for something else, such as pinning."
    )


def _spare_workers(figures: Figures) -> str | None:
    report = figures.report
    if report.batches < _FEWEST_BATCHES or not figures.work_seconds:
        return None
    busy = sum(figures.work_seconds.values()) + figures.outlier_seconds
    needed = max(1, math.ceil(1.5 * busy / (report.seconds - report.waited_seconds or math.inf)))
    if 2 * needed > report.workers:
        return None
    return (
        "use fewer workers, to save their memory. The loop hardly waited, and"
        f" num_workers={needed} would keep up."
    )


def _share(figures: Figures, seconds: float) -> str:
    report = figures.report
    busy = report.dataset_seconds + report.collate_seconds + report.sending_seconds
    return f"{seconds / busy:.0%}"
