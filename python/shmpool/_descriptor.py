"""A file descriptor that several processes share."""

import os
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
