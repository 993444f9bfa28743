"""File descriptors that several processes share, and how long they stay open."""

import fcntl
import os
import sys
import termios
import weakref
from multiprocessing import context, reduction, resource_sharer
from typing import Any, NamedTuple

from . import _core

# A fork server passes a child at most 251 descriptors. The rest are left for pipes and the like.
_MOST_FILES_PASSED = 200
_PARENT_ENDED = (
    "shmpool could not open a file, because this process's parent has ended. A fork server's child"
    f" that is given over {_MOST_FILES_PASSED} SharedLists opens the others in its parent, so keep"
    " the parent alive until the child has started."
)


class Identity(NamedTuple):
    """Tells a file from another that has taken its descriptor's number."""

    device: int
    inode: int

    @classmethod
    def of(cls, fd_or_path: int | str) -> "Identity":
        status = os.stat(fd_or_path)
        return cls(status.st_dev, status.st_ino)


class Descriptor:
    """Closed with the object, and passed on to a spawned process that has it as an argument."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._file = _core.File(fd)

    @property
    def fd(self) -> int:
        """Raises OSError if the program has closed it, even if the number is in use again."""
        return self._file.fileno()

    def __reduce__(self) -> tuple[Any, ...]:
        return receive, (reduction.DupFd(self.fd),)


class ReadableFile(Descriptor):
    """A file that other processes only read. A child can be given any number of them."""

    @property
    def path(self) -> str:
        """Where this user's other processes can open it, while this object lives."""
        return f"/proc/{os.readlink('/proc/self')}/fd/{self.fd}"

    def __reduce__(self) -> tuple[Any, ...]:
        child: Any = context.get_spawning_popen()
        if getattr(child, "method", None) != "forkserver" or len(child._fds) < _MOST_FILES_PASSED:
            return receive, (reduction.DupFd(self.fd), ReadableFile)
        if os.stat("/proc/self/fd").st_uid != os.geteuid():  # closed to others, as after setuid
            return receive, (resource_sharer.DupFd(self.fd), ReadableFile)
        vars(child).setdefault("shmpool_files", []).append(self)
        return fetch, (self.path, Identity.of(self.fd), _PARENT_ENDED)


def receive(duplicate: Any, kind: type[Descriptor] = Descriptor) -> Descriptor:
    return kind(duplicate.detach())


def reopen(path: str, identity: Identity) -> ReadableFile | None:
    """Open another process's file by its `path`. None if that process no longer has it."""
    try:
        found = ReadableFile(os.open(path, os.O_RDONLY))
    except (FileNotFoundError, ProcessLookupError):
        return None
    return found if Identity.of(found.fd) == identity else None


def fetch(path: str, identity: Identity, if_gone: str) -> ReadableFile:
    if (found := reopen(path, identity)) is None:
        raise RuntimeError(if_gone)
    return found


def unread_bytes(fd: int, request: int = termios.FIONREAD) -> int:
    return int.from_bytes(fcntl.ioctl(fd, request, b"\0\0\0\0"), sys.byteorder)


def keep_pipe_open(queue: Any) -> None:
    """Keep a queue's pipe out of any garbage cycle that the queue is in.

    The collector might close it first, and a finalizer would then write to whatever has its number.
    """
    weakref.finalize(queue, id, (queue._reader, queue._writer)).atexit = False
