"""The patches that watch the processes of a Pool or an executor."""

from .._diagnostics import task_pools
from .patch import Patch, within

_MANAGER = "concurrent.futures.process:_ExecutorManagerThread"

PATCHES = (
    Patch(
        "multiprocessing.pool:Pool._join_exited_workers",
        task_pools.warning_of_deaths,
        "Warns that a `Pool`'s process has died, and says why.",
    ),
    Patch(
        _MANAGER + ".terminate_broken",
        task_pools.explaining_deaths,
        "Adds to a `BrokenProcessPool` which process has died, and why.",
        (
            *within(_MANAGER + "#", "processes pending_work_items executor_reference"),
            _MANAGER + "#_broken",
        ),
    ),
)
