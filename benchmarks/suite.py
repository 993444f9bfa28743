"""What a suite tells the harness."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Figures = dict[str, Any]
STOCK, SHMPOOL = "stock", "shmpool"
PAIR = (STOCK, SHMPOOL)
PEERS = (STOCK, "file_system", "spdl", "grain")  # The safe ways to move a batch without shmpool.
REMEDIES = ("THP", "jemalloc", "tcmalloc")  # Stock, with another way to allocate.
NO_CACHE = "no-cache"  # shmpool, with SHMPOOL_WORKER_CACHE=0.


class Workload(NamedTuple):
    """A row of a table. A case is one workload with one source, which is a way of running it.

    `measure` is a function or a program. A function is called with the source and the least
    seconds, in a fork of an interpreter that has imported its suite, and returns its figures.

    A program is a list of arguments for a new interpreter in `suites/`, to which the workload's
    name, the source and the seconds are added. It prints its figures with `measure.announce`.
    """

    name: str
    title: str
    measure: Callable[[str, float], Figures] | list[str]
    sources: Sequence[str] = PAIR
    needs: Sequence[str] = ()  # The workload is left out if one of these modules is not installed.
    target: float = 0  # The least speed that shmpool should have, as a multiple of its rival's.


class Suite(NamedTuple):
    workloads: Sequence[Workload]
    rounds: int = 5
    seconds: float = 0.5
    sampling: float = 0  # Seconds between samples of a program's memory.
    # A round's programs prepare side by side, and then each waits in `measure.wait_for_turn`.
    prepare_together: bool = False
