"""What a row of the table of patches says."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Patch(NamedTuple):
    name: str  # written as _compat.py describes
    make: Callable[[Any], Any] | None  # from the original; None if it is applied elsewhere
    why: str
    needs: tuple[str, ...] = ()
    applies: bool = True
    # If the patch can stand in for the original: all the private names that this may use.
    only: str | None = None


def within(owner: str, names: str) -> tuple[str, ...]:
    return tuple(owner + name for name in names.split())
