"""Keeping a closed end's unread messages for as long as a duplicate of its descriptor is open.

An epoll set forgets a file when the file's last descriptor is closed, in whatever process. That is
how a duplicate is noticed without a search.
"""

import functools
import os
import re
import select
from collections.abc import Callable

from .._base import _core, pools
from .._base.descriptors import unread_bytes
from .._base.interrupts import ignoring


class _ClosedEnds:
    """Those that live on, with their channels."""

    def __init__(self) -> None:
        self._files = select.epoll()
        self._channels: dict[_core.Block, tuple[int, int]] = {}  # the number and inode of each
        pools.keep_until(self._release)

    def close(self, fd: int, channel: _core.Block, close: Callable[[], None]) -> None:
        inode = os.fstat(fd).st_ino
        with select.epoll() as probe:
            probe.register(fd, select.EPOLLIN)
            with ignoring(FileExistsError):  # an earlier duplicate had this number too
                self._files.register(fd, select.EPOLLIN)
            close()
            if probe.poll(0):
                self._channels[channel] = fd, inode

    def _release(self) -> bool:
        """The list in /proc also has the ends that have been read empty, but gVisor lacks it."""
        if not (channels := self._channels.copy()):
            return False
        with ignoring(OSError), open(f"/proc/self/fdinfo/{self._files.fileno()}", "rb") as entries:
            inodes = {int(each, 16) for each in re.findall(rb" ino:(\w+)", entries.read())}
            readable = set() if inodes else {fd for fd, _ in self._files.poll(0, len(channels))}
            for channel, (fd, inode) in channels.items():
                if inode not in inodes and fd not in readable:
                    self._channels.pop(channel, None)
        return False  # more may come


@functools.cache
def _closed_ends(_pid: int) -> _ClosedEnds:
    return _ClosedEnds()


def close_reading_end(fd: int, channel: _core.Block, close: Callable[[], None]) -> None:
    """Calls `close` exactly once."""
    calls = [close]
    try:
        with ignoring(OSError):
            if unread_bytes(fd):
                _closed_ends(os.getpid()).close(fd, channel, lambda: calls.pop()())
    finally:
        if calls:
            close()
