"""Where a message is going, which decides what may go into a pool and who owns it on the way."""

import dataclasses
import operator
from multiprocessing import resource_sharer
from typing import Any, NamedTuple

from .._base import _core, pools
from .._base.runtime import runtime

ANY_LENGTH = 1 << 63
_WORTH_A_BLOCK = 96 << 10  # below this, writing to the pipe is as fast


class Ticket(NamedTuple):
    """Lets the receiver attach a pool. Each descriptor is what ``DupFd`` returns."""

    pool: Any
    slot: Any = None  # keeps a spawned child's first messages alive


class Destination:
    """Nobody in particular. The message belongs to its sender, and values stay in the pickle,
    since that may reach another machine or be loaded twice.
    """

    def pool_for_moves(self) -> _core.Pool | None:
        """None leaves private storages to torch's own way."""
        return pools.open_sharing_pool() if runtime.moves_storages() else None

    rules = _core.Rules(ANY_LENGTH, pool_for_moves)
    longest_pickle = ANY_LENGTH  # a longer one is worth a block

    def owner_in(self, pool: _core.Pool) -> bytes | None:
        return None

    def reader_has(self, pool: _core.Pool) -> bool:
        return False

    def tickets(self, used: set[_core.Pool]) -> list[Ticket]:
        """A receiver fetches a pool through /proc, unless setuid has closed that way."""
        lacking = [pool for pool in used if not self.reader_has(pool)]
        if not lacking or _core.is_open_to_its_user():
            return []
        return [Ticket(resource_sharer.DupFd(pool.fileno())) for pool in lacking]


@dataclasses.dataclass(eq=False)
class Channel(Destination):
    """A pipe, as its writers know it. It owns the messages that they write."""

    pool: _core.Pool
    owner: bytes
    is_socket: bool
    guard: Any = None  # on the pipes of a task pool, it lets a task fail alone

    def has_reader(self) -> bool:
        """The pipe may live on without one, through a descriptor that was duplicated."""
        return self.pool.has_reader(self.owner)

    def pool_for_moves(self) -> _core.Pool | None:
        return self.pool if runtime.moves_storages() else None

    rules = _core.Rules(_WORTH_A_BLOCK, pool_for_moves, operator.attrgetter("pool", "owner"))
    longest_pickle = _WORTH_A_BLOCK

    def owner_in(self, pool: _core.Pool) -> bytes | None:
        return self.owner if self.has_reader() else None

    def reader_has(self, pool: _core.Pool) -> bool:
        return pool is self.pool
