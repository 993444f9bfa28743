"""What a suite tells the harness."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Figures = dict[str, Any]
STOCK, SHMPOOL = "stock", "shmpool"
PAIR = (STOCK, SHMPOOL)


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


class Suite(NamedTuple):
    workloads: Sequence[Workload]
    rounds: int = 3
    seconds: float = 0.8
    once: Sequence[str] = ()  # These sources are so slow that they run only in the first round.
    sampling: float = 0  # Seconds between samples of a program's memory, in the first round.
