"""A worker's account of its own time."""

from typing import Any

from .. import _core
from . import advice
from .activity import Activity, Cost


class Clock:
    """Notes each change of activity in the pool's header. For the log, it adds up their times."""

    def __init__(self, member: _core.Member, log: bool) -> None:
        self.member, self._log = member, log
        self.batch = -1
        self.spent = [0] * len(Activity)
        self._activity, self._since = Activity.STARTING, member.note(Activity.STARTING, -1)
        self._large_pickles = 0
        self._pickled_type: str | None = None

    def switch(self, activity: Activity) -> None:
        now = self.member.note(activity, self.batch)
        if self._log:
            self.spent[self._activity] += now - self._since
            self._activity, self._since = activity, now

    def look_into(self, batch: object, pickled_bytes: int) -> None:
        """Pickling a second time is slow, so it is done for few batches, and only for the log."""
        self._pickled_type = None
        if self._log and pickled_bytes >= advice.LARGE_PICKLE:
            self._large_pickles += 1
            if self._large_pickles % 16 == 1:
                self._pickled_type = advice.heaviest_pickled_type(batch)

    def cost(self, uncopied_bytes: int, copied_bytes: int, pickled_bytes: int) -> tuple[Any, ...]:
        """The fields of the Cost of the batch that is being sent."""
        if not self._log:
            return ()
        self.switch(Activity.IDLE)  # adds up the time of sending
        spent, self.spent = self.spent, [0] * len(Activity)
        cost = Cost(
            spent[Activity.DATASET],
            spent[Activity.COLLATE],
            spent[Activity.SENDING],
            spent[Activity.WAITING],
            uncopied_bytes,
            copied_bytes,
            pickled_bytes,
            self._pickled_type,
        )
        return tuple(cost)
