"""The blocks behind this process's storages.

Nothing is kept on the storage objects: torch 2.5 lets the garbage collector empty the
``__dict__`` of a storage that is still in use.
"""

import functools
import weakref
from collections.abc import Callable

from ._core import Block

_by_address: dict[int, weakref.ref[Block]] = {}
_left_behind: dict[Callable[[], bool], Block] = {}
_credit = 0


def note(block: Block) -> None:
    # The callback runs no Python code, in which a Ctrl-C would be raised and lost.
    address = block.address
    _by_address[address] = weakref.ref(block, functools.partial(_by_address.pop, address))


def at(address: int) -> Block | None:
    reference = _by_address.get(address)
    return None if reference is None else reference()


def keep_until(is_gone: Callable[[], bool], block: Block) -> None:
    """Hold a block whose storage is moving away: an older numpy view may still point into it."""
    _left_behind[is_gone] = block


def release() -> None:
    """Let go of the blocks that were left behind by storages which are gone now."""
    for is_gone in _left_behind.copy():
        if is_gone():
            _left_behind.pop(is_gone, None)


def release_now_and_then() -> None:
    """For every batch: costs a bounded time on average, however many blocks are kept."""
    global _credit
    _credit += 64
    if _credit >= len(_left_behind):
        _credit = 0
        release()
