"""A worker's account of its own time."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from ..._base import _core
from ..._base.activity import Activity
from ..._base.config import Settings
from ..activity import Timeline, WorkerTotals, index_to_show
from .rate_limit import RateLimit
from .vitals import VitalsReader

# Looking a name up in an enum takes longer than the rest of a switch.
_DATASET, _COLLATE = int(Activity.DATASET), int(Activity.COLLATE)
_SENDING, _WAITING = int(Activity.SENDING), int(Activity.WAITING)
_values_of = operator.attrgetter(*(field.name for field in dataclasses.fields(WorkerTotals)))


class WorkerMeter:
    """Notes each change of activity in the pool's header, and adds up the times of an epoch."""

    def __init__(self, member: _core.Member, settings: Settings, workers: int) -> None:
        self.member = member
        self.batch = -1
        self.indices: Sequence[Any] = ()  # of the batch, if its samples are told apart
        self._reader = VitalsReader(settings)
        self._trace_limit = RateLimit(workers) if settings.trace else None
        self._activity: int = Activity.STARTING
        self._since = member.note(Activity.STARTING, -1)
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
        self._spent_before = self._spent.copy()
        if not self._totals.first_sample_at:
            self._totals.first_sample_at = self._since
            self._reader.begin_epoch(self._since)

    def totals(self, uncopied_bytes: int, copied_bytes: int, pickled_bytes: int) -> tuple[Any, ...]:
        """Counts the batch that is being sent, and returns the values of a WorkerTotals."""
        reader, spent, totals = self._reader, self._spent, self._totals
        if self._activity == _SENDING:  # the other messages say that an epoch starts
            self.switch(_SENDING)
            if not self.has_run_out:
                totals.batches += 1
                totals.uncopied_bytes += uncopied_bytes
                totals.copied_bytes += copied_bytes
                totals.pickled_bytes += pickled_bytes
            totals.timeline = self._end_batch(totals)
            if (busy := spent[_DATASET] + spent[_COLLATE] + spent[_SENDING]) >= reader.due:
                reader.read(self._since, busy)
        totals.dataset_ns, totals.collate_ns = spent[_DATASET], spent[_COLLATE]
        totals.send_ns, totals.waiting_ns = spent[_SENDING], spent[_WAITING]
        totals.vitals = reader.packed
        return _values_of(totals)

    def _end_batch(self, totals: WorkerTotals) -> Timeline | None:
        spent, before, limit = self._spent, self._spent_before, self._trace_limit
        timed = self.sample_timer.end_batch(spent[_DATASET] - before[_DATASET])
        took, position, totals.warmup_ns, totals.outlier_ns = timed
        if took > totals.slowest_ns:
            totals.slowest_ns, totals.slowest_index = took, self._index_at(position)
        if limit is None or self._since < limit.due * 1e9:
            return None
        limit.count(self._since / 1e9)
        times = [spent[each] - before[each] for each in (_DATASET, _COLLATE, _WAITING, _SENDING)]
        return self.batch, self._since - sum(times), times, took, self._index_at(position)

    def _index_at(self, position: int) -> int | str | None:
        if position < 0 and len(self.indices) != 1:
            return None
        return index_to_show(self.indices[position]) if position < len(self.indices) else None

    def _reset(self) -> None:
        self.sample_timer = _core.SampleTimer()
        self.has_run_out = False  # then what it sends is the end of its stream, and no batch
        self._spent = [0] * len(Activity)
        self._totals = WorkerTotals()
