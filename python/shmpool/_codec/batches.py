"""A loader's channel, as its workers know it. Private tensors travel by value there."""

import copyreg
import pickle
from collections.abc import Iterator
from typing import Any

from .._base import _core
from .._base.runtime import WorkerRole, runtime
from .buffers import REGISTERED
from .destinations import Destination
from .plain import is_programs_code


class BatchDestination(Destination):
    def __init__(self, owner: bytes, role: WorkerRole, longest_pickle: int) -> None:
        self.longest_pickle = longest_pickle
        self._pool, self._owner, self._role = role.pool, owner, role

    def owner_in(self, pool: _core.Pool) -> bytes:
        return self._owner

    def reader_has(self, pool: _core.Pool) -> bool:
        return pool is self._pool or pool is runtime.sharing_pool

    def settle(self, packer: _core.Packer) -> None:
        packer.settle(self._pool, self._role.spare())

    def reduce_by_program(self, packer: _core.Packer, item: Any) -> Any:
        """What a pickler would do, but the items of a user's iterator are settled one by one."""
        reducer = REGISTERED.get(type(item)) or copyreg.dispatch_table.get(type(item))
        if reducer and is_programs_code(reducer):
            packer.before_user_code()
        reduced = reducer(item) if reducer else item.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        if not isinstance(reduced, tuple) or len(reduced) <= 3:
            return reduced
        iterators = [
            self._settling(packer, each) if isinstance(each, Iterator) else each
            for each in reduced[3:5]
        ]
        return *reduced[:3], *iterators, *reduced[5:]

    rules = _core.Rules(
        16 << 10, Destination.pool_for_moves, settle=settle, reduce_by_program=reduce_by_program
    )

    def _settling(self, packer: _core.Packer, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            yield item
            packer.before_user_code()
