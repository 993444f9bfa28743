"""The sealed memfd behind a list.

It holds the records end to end. Then come the offset of each record and of the end of the last,
and then the number of records, all as 64-bit integers.
"""

import array
import os
from collections.abc import Iterable
from typing import NamedTuple

from .. import _core
from .._descriptor import Descriptor
from .._runtime import runtime

_STEP = 1 << 20  # written at a time, so that no second copy builds up in private memory
_WORD = 8


class Identity(NamedTuple):
    """Tells a file from another that has taken its descriptor's number."""

    device: int
    inode: int

    @classmethod
    def of(cls, fd_or_path: int | str) -> "Identity":
        status = os.stat(fd_or_path)
        return cls(status.st_dev, status.st_ino)


class Contents(NamedTuple):
    data: memoryview
    offsets: memoryview


def create() -> Descriptor:
    return Descriptor(_core.sealable_memfd("shmpool-list"))


def fill(file: Descriptor, records: Iterable[bytes]) -> None:
    """Write the records and seal the file. If that fails, it is sealed empty."""
    try:
        _write(file.fd, records)
    except BaseException:
        os.ftruncate(file.fd, 0)  # at once, since the traceback keeps the file open
        raise
    finally:
        _core.seal(file.fd)


def read(file: Descriptor, populate: bool) -> Contents:
    """Map the file. A list's maker populates its mapping, because the kernel reports a page that
    only one worker has mapped as that worker's private memory.
    """
    data = memoryview(_core.SealedMapping(file.fd, os.fstat(file.fd).st_size, populate))
    words = data.cast("Q")
    return Contents(data, words[-words[-1] - 2 : -1])


def _write(fd: int, records: Iterable[bytes]) -> None:
    offsets = array.array("Q", [0])
    pending = bytearray()
    written = 0
    for record in records:
        offsets.append(offsets[-1] + len(record))
        if len(pending) + len(record) < _STEP:
            pending += record
        else:
            written = _append(fd, written, memoryview(pending))
            written = _append(fd, written, memoryview(record))
            pending = bytearray()
    pending += bytes(-offsets[-1] % _WORD)
    written = _append(fd, written, memoryview(pending))
    offsets.append(len(offsets) - 1)
    _append(fd, written, memoryview(offsets).cast("B"))


def _append(fd: int, end: int, data: memoryview) -> int:
    """Reserve room for `data` at `end`, write it there, and return the new end."""
    total = end + len(data)
    while end < total:
        step = data[:_STEP]
        try:
            runtime.headroom().reserve(fd, end, len(step), total)
        except _core.Shortage as shortage:
            raise runtime.no_room(shortage, "grow a SharedList to {}", total) from None
        count = os.pwrite(fd, step, end)
        end, data = end + count, data[count:]
    return end
