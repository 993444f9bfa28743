"""Which sample a worker is reading, and the words for it."""

import collections
import reprlib
from collections.abc import Iterator
from typing import Any

from ..._base import _core

_MOST_LISTED = 64


class TrackedIndices(list[Any]):
    """A batch's indices. Iterating over them shows in the pool's header which one is being read,
    and times each.
    """

    __slots__ = ("member", "timer")
    member: _core.Member
    timer: _core.SampleTimer

    def __iter__(self) -> Iterator[Any]:
        return self.member.follow(self.timer, self)


class LatestTasks:
    """The indices that one worker has last been sent."""

    def __init__(self, most: int, is_batched: bool, with_state: bool) -> None:
        """`most` is zero where samples have no index, as in an iterable dataset."""
        self._is_batched, self._with_state = is_batched, with_state
        self._latest: collections.deque[tuple[int, Any]] = collections.deque(maxlen=most)

    def add(self, task: Any) -> None:
        if type(task) is tuple:
            batch, indices = task[0], task[1][0] if self._with_state else task[1]
            # A sampler may fill one list again and again.
            self._latest.append((batch, indices[:] if type(indices) is list else indices))

    def name(self, batch: int, position: int) -> str:
        known = dict(self._latest)
        if batch not in known:
            return f"batch {batch}"
        return name(batch, known[batch], self._is_batched, position)


def name(batch: int, indices: Any, is_batched: bool, position: int) -> str:
    """As in "sample 17 of batch 3", or with no position "batch 3 (samples 5, 17, 2)"."""
    if not is_batched:
        return f"sample {_index(indices)} of batch {batch}"
    indices = _as_list(indices)
    if not isinstance(indices, list | tuple | range):
        return f"batch {batch} (samples {_index(indices)})"
    if 0 <= position < len(indices) or len(indices) == 1:
        return f"sample {_index(indices[max(0, position)])} of batch {batch}"
    listed, more = ", ".join(map(_index, indices[:_MOST_LISTED])), len(indices) - _MOST_LISTED
    return f"batch {batch} (samples {listed}{f' and {more} more' if more > 0 else ''})"


def _as_list(value: Any) -> Any:
    is_array = type(value).__module__ in ("numpy", "torch") and hasattr(value, "tolist")
    return value.tolist() if is_array else value


def _index(index: Any) -> str:
    short = reprlib.Repr()
    short.maxlist, short.maxstring, short.maxother = _MOST_LISTED, 200, 200
    return short.repr(_as_list(index))
