"""The trainer's answers to workers that are waiting for room in the pool.

A worker sends a prefetched batch only if that leaves room for two more. Otherwise it waits, and is
answered when the trainer needs that very batch. So a full pool slows a loader down, and an error
comes only when waiting cannot help.
"""

import collections
import gc
import time
import weakref
from typing import Any

from .._base import _core, errors
from .._base.runtime import runtime
from . import registry
from .protocol import Answer, Blocked
from .worker_config import WorkerConfig

_GRACE = 1.0  # seconds in which another thread of the program may still let go of a batch


class Backpressure:
    def __init__(self, config: WorkerConfig, iterator: Any) -> None:
        self._pool: _core.Pool = config.pool
        self._config, self._iterator = config, weakref.ref(iterator)
        self._batches = self._bytes = 0  # that have arrived
        self.delivered: collections.deque[tuple[int | None, _core.Unpacker]] = collections.deque()
        self.blocked: dict[int, Blocked] = {}
        self._answered: Blocked | None = None
        self._deadline: float | None = None  # for the batch that is needed; None after a success
        self._gone_around = self._shared_before = 0

    def note_arrival(self, worker_id: int, fitted: bool) -> None:
        if (blocked := self.blocked.pop(worker_id, None)) is not None and fitted:
            self._deadline = None
            self._warn(self._note_shortage(blocked.size), blocked)

    def note_size(self, size: int) -> None:
        self._batches += 1
        self._bytes += size

    def note_delivery(self, index: int | None, unpacker: _core.Unpacker) -> None:
        unreturned = getattr(self._iterator(), "_task_info", {})
        while self.delivered and self.delivered[0][0] not in unreturned:
            self.delivered.popleft()
        self.delivered.append((index, unpacker))

    def answer(self) -> None:
        needed = _needed(self._iterator())
        waiting = [each for each in self.blocked.items() if needed in (None, each[1].index)]
        if not waiting:
            return
        worker_id, blocked = min(waiting, key=lambda each: each[1].index)
        member = self._pool.member_at(blocked.slot)
        if member is None:
            del self.blocked[worker_id]  # it has died, and must not stand in the others' way
        elif blocked is not self._answered and (answer := self._decide(blocked)):
            member.answer, self._answered = answer.to(blocked.request), blocked

    def turn_all_away(self) -> None:
        """For the batches of an epoch that was left early, which nobody wants."""
        for blocked in self.blocked.values():
            if member := self._pool.member_at(blocked.slot):
                member.answer = Answer.GIVE_UP.to(blocked.request)

    def _note_shortage(self, size: int) -> str:
        """Work out what the pool would need so that no worker waits, after a batch of that size."""
        pool, config = self._pool, self._config
        need = sum(each._bytes_in_flight() for each in self._of_the_same_pool() if each is not self)
        # The loop's batch, the one that replaces it, and two that a prefetched one leaves free.
        need += (config.workers * config.prefetch_factor + 3) * size
        need += max(self._held_in_pool() + self._held_around(), size)
        need += need // 32  # blocks are rounded up, and leave gaps
        pool.need = max(pool.need, min(need, 1 << 62))
        return f"With room for {errors.amount(pool.need)} the loader runs at full speed."

    def _bytes_in_flight(self) -> int:
        unreturned = getattr(self._iterator(), "_task_info", {})
        return len(unreturned) * self._bytes // max(1, self._batches)

    def _of_the_same_pool(self) -> list["Backpressure"]:
        sessions = registry.sessions()
        return [each.backpressure for each in sessions if each.config.pool is self._pool]

    def _warn(self, remedy: str, blocked: Blocked) -> None:
        most = self._config.settings.max_size
        limit = "the memory limit"
        if most is not None:
            limit = f"max_size={errors.amount(most)}, or {limit},"
        runtime.warn_once(
            "held back",
            lambda: (
                f"prefetching is being held back, because {limit} leaves too little room for"
                f" batches of {errors.amount(blocked.size)}. The loader may be slower for it. To"
                " avoid that, raise the limit, keep fewer batches, or lower prefetch_factor."
                f" {remedy}"
            ),
        )

    def account_for(self, refused_bytes: int) -> str:
        """The trainer's half of a worker's refusal."""
        held = self._held_in_pool()
        in_flight = max(0, self._pool.stats().used_bytes - held)
        held += self._held_around()
        remedy = "There is little to let go of: if the limit must stay, lower batch_size."
        if held >= in_flight and held > 1.5 * refused_bytes:  # a loop holds one as it asks for more
            remedy = errors.KEEP_CLONES
        elif in_flight > refused_bytes:
            remedy = errors.PREFETCH_LESS
        return (
            f"The program still holds {errors.amount(held)} of batches, and"
            f" {errors.amount(in_flight)} more were in flight. {remedy}"
            f" {self._note_shortage(refused_bytes)}"
        )

    def _decide(self, blocked: Blocked) -> Answer:
        if blocked.limit is None:
            return Answer.GO_FIRST
        most = self._capacity(blocked)
        if blocked.limit == "max_size" and blocked.size > most:
            return Answer.GIVE_UP
        if self._deadline is None and not self._would_fit(blocked, most):
            gc.collect()  # batches in reference cycles wait for the collector
            self._deadline = time.monotonic() + _GRACE
            return Answer.NONE
        if self._would_fit(blocked, most):
            if self._gone_around == 0:
                self._shared_before = _received(runtime.sharing_pool)
            self._gone_around += blocked.size
            return Answer.GO_AROUND
        return Answer.GIVE_UP if time.monotonic() >= (self._deadline or 0) else Answer.NONE

    def _capacity(self, blocked: Blocked) -> int:
        """What batches may take in all, where the sharing pool is not under the same limit."""
        if blocked.limit == "max_size":
            return self._pool.max_size()
        return self._pool.stats().reserved_bytes if blocked.limit == "file_system" else 0

    def _would_fit(self, blocked: Blocked, most: int) -> bool:
        """Were it not for the batches that come after it."""
        return self._held_in_pool() + self._held_around() + blocked.size <= most

    def _held_in_pool(self) -> int:
        parked = sum(each._parked_bytes() for each in self._of_the_same_pool())
        return max(0, self._pool.received_bytes() - parked)

    def _parked_bytes(self) -> int:
        """Of the batches that the loop has yet to get. Pinning frees only their tensors."""
        unreturned = getattr(self._iterator(), "_task_info", {})
        return sum(
            each.held_bytes() for index, each in self.delivered.copy() if index in unreturned
        )

    def _held_around(self) -> int:
        """At most this much of the batches that went through the sharing pool is still kept."""
        return min(self._gone_around, max(0, _received(runtime.sharing_pool) - self._shared_before))


def _needed(iterator: Any) -> int | None:
    """The batch that must come first, or None if any will do."""
    return getattr(iterator, "_rcvd_idx", None) if getattr(iterator, "_in_order", True) else None


def _received(pool: _core.Pool | None) -> int:
    return 0 if pool is None else pool.received_bytes()
