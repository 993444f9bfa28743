"""How a process comes by the pools of others: from its parent, or from a message's sender."""

import contextvars
import os
from multiprocessing import AuthenticationError, context, reduction
from typing import Any

from .._base import _core
from .._base.descriptors import Descriptor
from .._base.errors import OutOfSharedMemoryError
from .._base.interrupts import ignoring
from .._base.runtime import runtime
from .destinations import Destination, Ticket


class ChildStart(Destination):
    """The start of a spawned child, whose messages must not depend on the parent staying alive.

    In each pool they belong to a slot that lives by a descriptor, which the child inherits.
    """

    def __init__(self) -> None:
        self.popen: Any = None  # known once the child's state is being pickled
        self._owners: dict[_core.Pool, bytes] = {}
        self._descriptors: list[Descriptor] = []
        self._unsent: list[Ticket] = []

    def __enter__(self) -> "ChildStart":
        self._outer = _start.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _start.reset(self._outer)
        self._descriptors.clear()
        self._owners.clear()

    def owner_in(self, pool: _core.Pool) -> bytes:
        if pool not in self._owners:
            fd, self._owners[pool] = pool.reserve_slot()
            slot = Descriptor(fd)
            file = Descriptor(os.dup(pool.fileno()))  # a child cannot be passed one number twice
            self._descriptors += slot, file
            self._unsent.append(Ticket(reduction.DupFd(file.fd), reduction.DupFd(slot.fd)))
        return self._owners[pool]

    def tickets(self, used: set[_core.Pool]) -> list[Ticket]:
        """Each goes with the first message that needs it."""
        tickets, self._unsent = self._unsent, []
        return tickets


_start: contextvars.ContextVar[ChildStart | None] = contextvars.ContextVar("start", default=None)


def of_this_thread() -> Destination:
    """For a registered reducer, which Python gives no way to tell where its pickle is going."""
    start = _start.get()
    return start if start and context.get_spawning_popen() is not None else Destination()


def redeem(ticket: Ticket) -> None:
    """If this fails, the pool may be attached already, or be within reach through /proc."""
    if ticket.slot is not None:  # it stays for good, since some messages may be opened late
        runtime.inherited_slots.append(Descriptor(ticket.slot.detach()))
    with ignoring(
        AuthenticationError, EOFError, OSError, OutOfSharedMemoryError, _core.ForeignFile
    ):
        file = Descriptor(ticket.pool.detach())
        _core.Pool.attach(runtime.headroom(), file.fd).keep_attached()
        runtime.on_change()


def attach(address: bytes) -> _core.Pool:
    """The pool that an address, or the start of a handle, names."""
    pool = _core.Pool.fetch(runtime.headroom(), address)
    runtime.on_change()
    return pool
