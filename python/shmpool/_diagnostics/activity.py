"""What a worker is doing, which it notes in the pool's header, and what its batches have cost."""

import enum
from typing import NamedTuple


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
    grown_bytes: int  # of private memory, since an early moment of the worker's life
    given_back_bytes: int  # of pages that the worker had copied by reading them
    vitals: bytes  # packed Vitals, which change far less often than batches come


def describe(activity: int) -> str:
    return _WORDS.get(activity, "unknown")  # type: ignore[call-overload,no-any-return]
