"""How a process comes by the pools of others: from its parent, or from a message's sender."""

import os
from multiprocessing import context

import _shmpool_boot

from .. import _core
from .._descriptor import Descriptor
from .._runtime import runtime


class Launch:
    """The start of a spawned child, whose messages must not depend on the parent staying alive.

    In each pool they belong to a slot that lives by a descriptor, which the child inherits.
    """

    def __init__(self) -> None:
        self.popen: object = None  # known once the child's state is being pickled
        self._owners: dict[_core.Pool, bytes] = {}
        self._descriptors: list[Descriptor] = []
        self._unsent: list[_shmpool_boot.Admission] = []

    def owner_in(self, pool: _core.Pool) -> bytes:
        if pool not in self._owners:
            fd, self._owners[pool] = pool.reserve_slot()
            slot = Descriptor(fd)
            file = Descriptor(os.dup(pool.fileno()))  # a child cannot be passed one number twice
            self._descriptors += slot, file
            self._unsent.append(_shmpool_boot.Admission(file.fd, slot.fd))
        return self._owners[pool]

    def take_admissions(self) -> list[_shmpool_boot.Admission]:
        """Each goes with the first message that needs it."""
        admissions, self._unsent = self._unsent, []
        return admissions

    def admit_to_sharing_pool(self) -> _shmpool_boot.Admission | None:
        self.popen = context.get_spawning_popen()
        if runtime.sharing_pool is None or not runtime.choice.on:
            return None
        self.owner_in(runtime.sharing_pool)
        return self.take_admissions()[0]

    def close(self) -> None:
        self._descriptors.clear()
        self._owners.clear()


def enter(admission: _shmpool_boot.Admission) -> _core.Pool:
    """In the child. The slot stays for good, since some of its messages may be opened late."""
    _shmpool_boot.arrivals.admissions.remove(admission)
    runtime.inherited_slots.append(Descriptor(admission.slot_fd))
    try:
        return _core.Pool.attach(runtime.headroom(), admission.pool_fd)
    finally:
        os.close(admission.pool_fd)


def attach(address: bytes) -> _core.Pool:
    """The pool that an address, or the start of a handle, names."""
    try:
        for admission in list(_shmpool_boot.arrivals.admissions):
            enter(admission).keep_attached()
        pool = _core.Pool.fetch(runtime.headroom(), address)
    except _core.Shortage as shortage:
        raise runtime.no_room(shortage, "attach another process's pool", 0) from None
    runtime.on_attach()
    return pool
