"""File descriptors that several processes share, and how long they stay open."""

import os
import weakref
from multiprocessing import reduction
from typing import Any

from . import _core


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


def receive(duplicate: Any) -> Descriptor:
    return Descriptor(duplicate.detach())


def keep_pipe_open(queue: Any) -> None:
    """Keep a queue's pipe out of any garbage cycle that the queue is in.

    The collector might close it first, and a finalizer would then write to whatever has its number.
    """
    weakref.finalize(queue, id, (queue._reader, queue._writer)).atexit = False
