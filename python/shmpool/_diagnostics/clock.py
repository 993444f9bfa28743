"""A worker's account of its own time."""

import pickle
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _core
from .._config import Settings
from .._errors import ignoring
from .activity import Activity
from .advice import LARGE_PICKLE
from .vitals import Gauges

# Looking a name up in an enum takes longer than the rest of a switch.
_DATASET, _COLLATE = int(Activity.DATASET), int(Activity.COLLATE)
_SENDING, _WAITING = int(Activity.SENDING), int(Activity.WAITING)


class Clock:
    """Notes each change of activity in the pool's header, and adds up the times of an epoch."""

    def __init__(self, member: _core.Member, settings: Settings) -> None:
        self.member, self._log = member, settings.log
        self.batch = -1
        self._gauges = Gauges()
        self._activity: int = Activity.STARTING
        self._since = member.note(Activity.STARTING, -1)
        self._first_sample_at = 0
        self._pickled_type: str | None = None
        self._reset()

    def switch(self, activity: int) -> None:
        now = self.member.note(activity, self.batch)
        self._spent[self._activity] += now - self._since
        self._activity, self._since = activity, now

    def begin_epoch(self) -> None:
        self.switch(Activity.STARTING)
        self._reset()

    def begin_batch(self, batch: int) -> None:
        self.batch = batch
        self.switch(_DATASET)
        if not self._first_sample_at:
            self._first_sample_at = self._since
            self._gauges.begin_epoch(self._since)

    def look_into(self, batch: object, pickled_bytes: int) -> None:
        """This pickles a second time and so runs the program's reducers, so it is for the log."""
        if self._log and pickled_bytes >= LARGE_PICKLE and self._pickled_type is None:
            self._pickled_type = _heaviest_pickled_type(batch)

    def cost(self, uncopied_bytes: int, copied_bytes: int, pickled_bytes: int) -> tuple[Any, ...]:
        """Counts the batch that is being sent, and returns the fields of a Cost."""
        gauges, spent = self._gauges, self._spent
        if self._activity == _SENDING:  # the other messages say that an epoch starts
            self.switch(_SENDING)
            self._batches += 1
            self._uncopied += uncopied_bytes
            self._copied += copied_bytes
            self._pickled += pickled_bytes
            if (busy := spent[_DATASET] + spent[_COLLATE] + spent[_SENDING]) >= gauges.due:
                gauges.read(self._since, busy)
        return (
            self._batches,
            self._first_sample_at,
            spent[_DATASET],
            spent[_COLLATE],
            spent[_SENDING],
            spent[_WAITING],
            self._uncopied,
            self._copied,
            self._pickled,
            self._pickled_type,
            gauges.grown,
            gauges.packed,
        )

    def _reset(self) -> None:
        self._spent = [0] * len(Activity)
        self._batches = self._first_sample_at = self._uncopied = self._copied = self._pickled = 0
        self._pickled_type = None


def _heaviest_pickled_type(batch: object) -> str:
    """Empty if the batch has nothing but arrays and tensors."""
    sizes: Counter[str] = Counter()
    for leaf in _leaves(batch):
        kind = type(leaf)
        with ignoring(Exception):
            name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            sizes[name] += len(pickle.dumps(leaf))
    return max(sizes, key=sizes.__getitem__, default="")


def _leaves(item: Any, depth: int = 8) -> Iterator[object]:
    if isinstance(item, Mapping | list | tuple) and depth > 0:
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _leaves(part, depth - 1)
    elif _is_a(item, "numpy", "ndarray"):
        yield from _leaves(item.tolist(), depth - 1) if item.dtype.hasobject else ()
    elif not _is_a(item, "torch", "Tensor"):
        yield item


def _is_a(item: object, module: str, name: str) -> bool:
    return isinstance(item, getattr(sys.modules.get(module), name, ()))
