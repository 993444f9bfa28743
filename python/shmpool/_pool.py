"""The figures of this process's pools. A pickled Stats names this module."""

import dataclasses

from ._base import _core, pools
from ._base.runtime import runtime


@dataclasses.dataclass(frozen=True)
class Stats:
    """Bytes are payload; the tables come on top.

    The first five fields are about the batches of a process and its workers, and they alone decide
    equality. The others are about the sharing pool, which relatives have in common.
    """

    reserved_bytes: int = 0
    used_bytes: int = 0
    peak_used_bytes: int = 0
    live_blocks: int = 0
    allocations: int = 0
    shared_reserved_bytes: int = dataclasses.field(default=0, compare=False)
    shared_used_bytes: int = dataclasses.field(default=0, compare=False)
    shared_live_blocks: int = dataclasses.field(default=0, compare=False)


def stats() -> Stats:
    """Return the figures of the pools, which are all zero before there is one."""
    pools.forget_closed_pools()
    pools.release_kept_blocks()
    batches = runtime.batch_pool and runtime.batch_pool.stats()
    shared = runtime.sharing_pool and runtime.sharing_pool.stats()
    figures = {}
    for field in dataclasses.fields(Stats):
        name = field.name.removeprefix("shared_")
        figures[field.name] = getattr(batches if name == field.name else shared, name, 0)
    return Stats(**figures)


def trim() -> None:
    """Give free memory above ``size`` back to the system now."""
    pools.forget_closed_pools()
    pools.release_kept_blocks()
    for pool in filter(_core.Pool.is_open, _core.Pool.all()):
        pool.trim()
