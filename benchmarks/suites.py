"""Which workloads are measured with which sources."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jobs
import loaders
import queues
import workloads
from measure import Figures
from ordinary import JOBS
from pipelines import PIPELINES
from sources import PAIR, SOURCES, STOCK
from workloads import TRANSPORT, Workload

REMEDIES = ("THP", "jemalloc", "tcmalloc")  # stock torch, in an interpreter started another way


class Case(NamedTuple):
    workload: str
    title: str
    source: str
    action: Callable[[], Figures]


def timed(
    workload: Workload,
    sources: Iterable[str],
    seconds: float,
    workers: int = 2,
    persistent: bool = True,
) -> list[Case]:
    def case(source: str) -> Case:
        loader = STOCK if source in REMEDIES else source
        action = functools.partial(loaders.speed, workload, loader, workers, persistent, seconds)
        title = workload.title + ("" if workers == 2 else f", num_workers={workers}")
        return Case(workload.name, title, source, action)

    return [case(source) for source in sources]


def pipelines(seconds: float) -> list[Case]:
    return [case for each in PIPELINES for case in timed(each, (*PAIR, *REMEDIES), seconds)]


def whole_jobs(_seconds: float) -> list[Case]:
    return [
        Case(name, job.title, source, functools.partial(jobs.speed, name, source != STOCK))
        for name, job in JOBS.items()
        for source in PAIR
    ]


def transport(seconds: float) -> list[Case]:
    # The ring and SPDL are given only dense tensors and arrays.
    plain = (*PAIR, "file_system", "num_workers=0")
    fewer = {"filled45": PAIR, "empty45": PAIR, "bytes": plain, "crops": plain}
    return [
        case
        for name, workload in TRANSPORT.items()
        for case in timed(workload, fewer.get(name, SOURCES), seconds)
    ]


def restarts(seconds: float) -> list[Case]:
    chosen = [
        each for name, each in TRANSPORT.items() if name not in ("filled45", "bytes", "crops")
    ]
    return [case for each in chosen for case in timed(each, PAIR, seconds, persistent=False)]


def queue_items(seconds: float) -> list[Case]:
    return [
        Case(item.name, item.title, source, functools.partial(queues.speed, item, source, seconds))
        for item in queues.ITEMS
        for source in queues.SOURCES
    ]


def scaling(seconds: float) -> list[Case]:
    sized = [workloads.of_size(1 << power) for power in (10, 15, 20, 25, 30)]
    wide = [workloads.of_tensors(count) for count in (1, 10, 100, 1000)]
    cases = [case for workload in sized + wide for case in timed(workload, PAIR, seconds)]
    for workers in (1, 2, 4, 8, 16):
        cases += timed(TRANSPORT["uint8"], PAIR, seconds, workers)
    return cases


def rss(_seconds: float) -> list[Case]:
    workload = dataclasses.replace(TRANSPORT["float32"], batches=320)
    measure = functools.partial(loaders.summed_rss, workload, workers=16)
    return [
        Case(workload.name, workload.title, source, functools.partial(measure, source))
        for source in PAIR
    ]


SUITES = {
    "pipelines": pipelines,
    "jobs": whole_jobs,
    "transport": transport,
    "restarts": restarts,
    "queues": queue_items,
    "scaling": scaling,
    "rss": rss,
}
ONE_ROUND = ("scaling", "rss")  # they are slow, and show a trend or a size
