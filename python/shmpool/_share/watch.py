"""Noticing that the program changes the items that it reads, which are copies.

A process keeps a few of the items that it has read, and looks later whether they pickle as before.
It watches its first reads, the first of each loop over a container, and then one in a thousand.
"""

import collections
import contextlib
import json
import os
import weakref
from typing import NamedTuple

from .._base import log
from .._base.descriptors import ReadableFile
from .._base.interrupts import ignoring
from .._base.runtime import runtime
from .._shared_list import items

_FIRST_READS = 64
_BETWEEN_READS = 1009  # a prime, so that containers which are read in turn all have their turn
_MOST_KEPT = 16
_IMMUTABLE = (str, bytes, int, float, bool, type(None))


class _Read(NamedTuple):
    item: object
    digest: int | None
    name: str


class Watch:
    """Call `note` once more than `unwatched` items have been read. Threads may miscount."""

    def __init__(self, file: ReadableFile) -> None:
        self._file = file
        self.kept = collections.deque[_Read]()
        self.begin()
        _all.add(self)

    def begin(self) -> None:
        self.unwatched, self._first_reads = 0, _FIRST_READS
        self.kept.clear()

    def note(self, item: object, name: str) -> None:
        self._first_reads -= 1
        self.unwatched = 0 if self._first_reads > 0 else _BETWEEN_READS
        with contextlib.suppress(IndexError):  # none is kept
            self.check(self.kept[-1])
            if len(self.kept) >= _MOST_KEPT:
                self.check(self.kept.popleft())
        if type(item) not in _IMMUTABLE:
            self.kept.append(_Read(item, _digest(item), name))
            log.at_exit(_check_all)

    def check(self, read: _Read) -> None:
        if _digest(read.item) == read.digest:
            return
        self.kept.clear()
        # A trainer and its workers have the descriptor's position in common, and nothing reads it.
        with ignoring(OSError):
            if os.lseek(self._file.fd, 1, os.SEEK_CUR) == 1:
                runtime.warn_once(f"change to {read.name}", lambda: _words(read.name))


def way_out(name: str) -> str:
    if not name:
        return "To keep it as it was, do not pass it to shmpool.share, and unset SHMPOOL_SHARE."
    call = f"shmpool.share(dataset, skip={json.dumps([name], ensure_ascii=False)})"
    return f"To keep it as it was, call {call}, and unset SHMPOOL_SHARE if that is set."


def _words(name: str) -> str:
    return (
        f"the program changed an item that it read from `{name or 'dataset'}`. That container has"
        " been shared, so each read makes a copy, and later reads will not see the change. This is"
        f" harmless if the change is only meant for one sample. {way_out(name)}"
    )


def _digest(item: object) -> int | None:
    with ignoring(Exception):  # it was given something that cannot be pickled
        return hash(items.recorder(items.Reducers())(item))
    return None


def _check_all() -> None:
    for watch in list(_all):
        for read in watch.kept.copy():
            watch.check(read)


def _begin_all() -> None:
    for watch in list(_all):
        watch.begin()


_all = weakref.WeakSet[Watch]()
os.register_at_fork(after_in_child=_begin_all)
