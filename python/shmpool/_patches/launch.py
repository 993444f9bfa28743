"""The patches that speed up the start of workers."""

from .patch import Patch, within

_SERVER = "multiprocessing.forkserver:_forkserver"

PATCHES = (
    Patch(
        _SERVER + "._preload_modules",
        None,
        "Has one more module while a loader starts the fork server, which then imports torch.",
        (
            _SERVER + "._forkserver_pid",
            *within("multiprocessing.popen_", "forkserver:Popen#_fds spawn_posix:Popen#_fds"),
        ),
    ),
)
