"""The words for what a worker is doing, and its totals for an epoch."""

import dataclasses
from typing import Any

_WORDS = "starting", "idle", "in the dataset", "in collate", "sending", "waiting for room"

# A batch's number; when it began; its times in the dataset, in collate, waiting for room and
# sending; and the time and the index of its slowest sample.
Timeline = tuple[int, int, list[int], int, int | str | None]


@dataclasses.dataclass(slots=True)
class WorkerTotals:
    """One worker's totals for the epoch so far. Their values come with each of its batches."""

    batches: int = 0
    first_sample_at: int = 0  # in nanoseconds, on the clock of time.monotonic()
    dataset_ns: int = 0
    collate_ns: int = 0
    send_ns: int = 0
    waiting_ns: int = 0  # for room in the pool
    uncopied_bytes: int = 0
    copied_bytes: int = 0
    pickled_bytes: int = 0
    vitals: bytes = b""  # packed Vitals, which change far less often than batches come
    warmup_ns: int = 0  # by which its first sample outlasted the mean of the others
    outlier_ns: int = 0  # in later samples that took many times that mean
    slowest_ns: int = 0  # of one sample
    slowest_index: int | str | None = None
    timeline: Timeline | None = None  # of this batch alone, if a trace is to show it


def index_to_show(index: Any) -> int | str | None:
    """A sample's index as a number or a text, or None if that would run the program's code."""
    kind = type(index)
    if kind.__module__ in ("numpy", "torch") and getattr(index, "ndim", None) == 0:
        index = index.item()
    elif kind is tuple and all(type(each) in (int, float, str) for each in index):
        index = repr(index)
    return index if type(index) is int else index[:200] if type(index) is str else None


def describe(activity: int) -> str:
    return _WORDS[activity] if 0 <= activity < len(_WORDS) else "unknown"
