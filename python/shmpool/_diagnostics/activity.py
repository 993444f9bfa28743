"""What a worker is doing, which it notes in the pool's header, and its totals for an epoch."""

import enum
from typing import Any, NamedTuple


class Activity(enum.IntEnum):
    STARTING = 0
    IDLE = 1
    DATASET = 2
    COLLATE = 3
    SENDING = 4
    WAITING = 5


_WORDS = {
    Activity.STARTING: "starting",
    Activity.IDLE: "idle",
    Activity.DATASET: "in the dataset",
    Activity.COLLATE: "in collate",
    Activity.SENDING: "sending",
    Activity.WAITING: "waiting for room",
}


# A batch's number; when it began; its times in the dataset, in collate, waiting for room and
# sending; and the time and the index of its slowest sample.
Timeline = tuple[int, int, list[int], int, int | str | None]


class WorkerTotals(NamedTuple):
    """One worker's totals for the epoch so far. They come with each of its batches."""

    batches: int
    first_sample_at: int  # in nanoseconds, on the clock of time.monotonic()
    dataset_ns: int
    collate_ns: int
    send_ns: int
    waiting_ns: int  # for room in the pool
    uncopied_bytes: int
    copied_bytes: int
    pickled_bytes: int
    vitals: bytes  # packed Vitals, which change far less often than batches come
    warmup_ns: int  # by which its first sample outlasted the mean of the others
    outlier_ns: int  # in later samples that took many times that mean
    slowest_ns: int  # of one sample
    slowest_index: int | str | None
    timeline: Timeline | None  # of this batch alone, if a trace is to show it


def plain_index(index: Any) -> int | str | None:
    """A sample's index as a number or a text, or None if that would run the program's code."""
    kind = type(index)
    if kind.__module__ in ("numpy", "torch") and getattr(index, "ndim", None) == 0:
        index = index.item()
    elif kind is tuple and all(type(each) in (int, float, str) for each in index):
        index = repr(index)
    return index if type(index) is int else index[:200] if type(index) is str else None


def describe(activity: int) -> str:
    return _WORDS.get(activity, "unknown")  # type: ignore[call-overload,no-any-return]
