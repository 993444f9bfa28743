"""A file descriptor that a loader and its workers share."""

import os
from multiprocessing import reduction
from typing import Any


class Descriptor:
    """Closed with the object, and passed on to a spawned process that has it as an argument."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._close = os.close  # modules may be gone by the time a finalizer runs
        os.set_inheritable(fd, False)

    def __del__(self) -> None:
        self._close(self.fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return receive, (reduction.DupFd(self.fd),)


def receive(duplicate: Any) -> Descriptor:
    return Descriptor(duplicate.detach())
