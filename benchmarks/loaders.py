"""One measurement of a loader."""

import itertools
from collections.abc import Iterable
from typing import Any

from measure import Figures, PeakMemory, consume
from sources import SOURCES, Job
from workloads import Repeated, Workload

SETTLING_SECONDS = 0.2


def open_source(workload: Workload, source: str, workers: int, persistent: bool) -> Iterable[Any]:
    dataset = Repeated(workload.make_samples(), workload.batches * workload.batch_size)
    return SOURCES[source](Job(dataset, workload.batch_size, workload.collate, workers, persistent))


def speed(
    workload: Workload, source: str, workers: int, persistent: bool, seconds: float
) -> Figures:
    """Memory is sampled in the warm-up and at the end, since sampling would disturb the timing."""
    memory = PeakMemory()
    epochs = itertools.repeat(open_source(workload, source, workers, persistent))
    stream = itertools.chain.from_iterable(epochs)
    # The warm-up ends after every worker has started and has filled all its prefetched batches.
    with memory.sampling(0.005):
        consume(stream, 0, min(4 * workers, workload.batches))
        consume(stream, SETTLING_SECONDS, workers)
    if persistent:
        # Workers finish in turn, so only whole rounds of them give a true rate.
        figures = consume(stream, seconds, max(2 * workers, workload.cycle))
    else:
        # Starting the workers is part of the cost here, so only whole epochs count.
        stream = itertools.chain.from_iterable(epochs)
        figures = consume(stream, seconds, workload.batches)
    memory.sample()
    return figures | memory.figures


def summed_rss(workload: Workload, source: str, workers: int) -> Figures:
    """The same number of batches for each source, since a worker's RSS may grow with each one."""
    memory = PeakMemory()
    stream = iter(open_source(workload, source, workers, persistent=True))
    with memory.sampling(0.1):
        consume(stream, 0, workload.batches)
    memory.sample()
    return memory.figures
