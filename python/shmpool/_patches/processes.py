"""The patches to the start of a process."""

from .. import _processes
from .patch import Patch, within

PATCHES = (
    Patch(
        "multiprocessing.process:BaseProcess.start",
        _processes.starting,
        "Passes on the choice and the pools, and takes over a loader's worker.",
        within("multiprocessing.process:BaseProcess#", "_config _target _args _kwargs _popen"),
    ),
)

HANG_CURE = (
    Patch(
        "multiprocessing.util:spawnv_passfds",
        _processes.closing_childs_end,
        "Turns the death of a child that is reading its arguments from a hang into an error.",
        ("multiprocessing.spawn:spawn_main#pipe_handle",),
    ),
)

ADDRESS_CURE = (
    Patch(
        "multiprocessing.connection:arbitrary_address",
        _processes.short_address,
        "Lets the sockets of a forkserver or a manager work in a `TMPDIR` of any length.",
    ),
)
