"""The patch that watches the processes of a Pool."""

from .._diagnostics import task_pools
from .patch import Patch

PATCHES = (
    Patch(
        "multiprocessing.pool:Pool._join_exited_workers",
        task_pools.warning_of_deaths,
        "Warns that a `Pool`'s process has died, and says why.",
    ),
)
