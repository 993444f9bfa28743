"""The patches that watch the processes of a Pool."""

from .._diagnostics import task_pools
from .patch import Patch

PATCHES = (
    Patch(
        "multiprocessing.pool:Pool._repopulate_pool_static",
        task_pools.noting_processes,
        "Notes the count of OOM kills as a `Pool`'s processes start.",
        ("multiprocessing.pool:Pool._repopulate_pool_static#pool",),
    ),
    Patch(
        "multiprocessing.pool:Pool._join_exited_workers",
        task_pools.warning_of_deaths,
        "Warns that a `Pool`'s process has died, and says why.",
    ),
)
