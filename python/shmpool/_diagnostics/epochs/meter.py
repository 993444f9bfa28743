"""A worker's account of its own time."""

from typing import Any

from ... import _core
from ..._base.config import Settings
from ..activity import Activity
from .vitals import VitalsReader

# Looking a name up in an enum takes longer than the rest of a switch.
_DATASET, _COLLATE = int(Activity.DATASET), int(Activity.COLLATE)
_SENDING, _WAITING = int(Activity.SENDING), int(Activity.WAITING)


class WorkerMeter:
    """Notes each change of activity in the pool's header, and adds up the times of an epoch."""

    def __init__(self, member: _core.Member, settings: Settings) -> None:
        self.member = member
        self.batch = -1
        self._reader = VitalsReader(settings)
        self._activity: int = Activity.STARTING
        self._since = member.note(Activity.STARTING, -1)
        self._first_sample_at = 0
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
            self._reader.begin_epoch(self._since)

    def cost(self, uncopied_bytes: int, copied_bytes: int, pickled_bytes: int) -> tuple[Any, ...]:
        """Counts the batch that is being sent, and returns the fields of a WorkerTotals."""
        reader, spent = self._reader, self._spent
        if self._activity == _SENDING:  # the other messages say that an epoch starts
            self.switch(_SENDING)
            self._batches += 1
            self._uncopied += uncopied_bytes
            self._copied += copied_bytes
            self._pickled += pickled_bytes
            if (busy := spent[_DATASET] + spent[_COLLATE] + spent[_SENDING]) >= reader.due:
                reader.read(self._since, busy)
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
            reader.grown,
            self.given_back,
            reader.packed,
        )

    def _reset(self) -> None:
        self._spent = [0] * len(Activity)
        self._batches = self._first_sample_at = self._uncopied = self._copied = self._pickled = 0
        self.given_back = 0
