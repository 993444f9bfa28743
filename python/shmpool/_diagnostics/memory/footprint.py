"""How much memory is a process's own. Pages that it shares with its trainer are the trainer's.

The kernel's answer, in ``smaps``, takes about 25 ms for each GiB, and the process can map and unmap
nothing meanwhile. So this looks at a fixed sample of pages, a few microseconds at a time.
"""

import math
import mmap
import os
import re
import time
from array import array

from ..._base.interrupts import ignoring
from .. import proc

_PAGE = mmap.PAGESIZE
_RUN = 16  # pages in one probe
_MOST_PROBES = 1024
_SMALLEST_MAPPING = 256 << 10
_WRITABLE = re.compile(rb"\n([0-9a-f]+)-([0-9a-f]+) rw.p")
_ANONYMOUS = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) rw.p \S+ \S+ 0\b", re.MULTILINE)
# The top byte of an entry in pagemap, for a page that is present and belongs to no file.
_SHARED, _OWN = 0x80, 0x81
_KNOWN_BITS = bytes(byte & 0xA1 for byte in range(256))


def anonymous(pid: int | str) -> int:
    """With what is still shared after a fork. Zero for a process that has ended."""
    pages = proc.numbers(f"/proc/{pid}/statm")
    return (pages[1] - pages[2]) * _PAGE if pages else 0


def _anonymous_addresses(maps: bytes) -> int:
    """The size of the writable mappings that have no file."""
    return sum(int(end, 16) - int(start, 16) for start, end in _ANONYMOUS.findall(maps))


def private(pid: int) -> int:
    footprint = Footprint(pid, proc.read(f"/proc/{pid}/maps"))
    footprint.advance(math.inf)
    return footprint.private or 0


class Footprint:
    """Follows one process. `grown` counts from the start; `private` needs one whole pass first.

    The probes are kept in arrays, since a thousand new objects would start a collection.
    """

    def __init__(self, pid: int | str, maps: bytes) -> None:
        self._pid = pid
        self._pages, self._weights = _place_probes(maps)
        self._shared = bytearray()  # each probe's count of shared pages, when it was last read
        self._next = 0
        self._own = 0.0  # in the first pass
        self._copied = 0.0  # in the later ones
        self._first_anonymous = anonymous(pid)
        self._has_pagemap = os.path.exists(f"/proc/{pid}/pagemap")
        self._first_addresses = 0 if self._has_pagemap else _anonymous_addresses(maps)
        self._base = self.grown = 0
        self.private: int | None = None

    def advance(self, seconds: float) -> None:
        """Reads probes for about that long, or to the end of a pass."""
        deadline, count = time.perf_counter() + seconds, len(self._pages)
        first, self._next = self._next, 0
        with ignoring(OSError):  # without pagemap, all of the memory counts as its own
            pagemap = os.open(f"/proc/{self._pid}/pagemap", os.O_RDONLY)
            try:
                for probe in range(first, count):
                    self._read(pagemap, probe)
                    if time.perf_counter() > deadline:
                        self._next = (probe + 1) % count
                        break
            finally:
                os.close(pagemap)
        # A leak raises the total. A copy of a shared page does not, but the probes see it.
        total = anonymous(self._pid)
        self.grown = int(total - self._first_anonymous + self._copied)
        if not self._has_pagemap:
            # gVisor also counts a mapped file's pages as anonymous. Reading one maps no more
            # addresses, as a leak does.
            addresses = _anonymous_addresses(proc.read(f"/proc/{self._pid}/maps"))
            self.grown = min(self.grown, addresses - self._first_addresses)
        if self.private is None and self._next == 0:
            self._base = (min(int(self._own), total) if any(self._shared) else total) - self.grown
        if self.private is not None or self._next == 0:
            self.private = max(0, min(total, self._base + self.grown))

    def _read(self, pagemap: int, probe: int) -> None:
        kinds = os.pread(pagemap, 8 * _RUN, 8 * self._pages[probe])[7::8].translate(_KNOWN_BITS)
        shared, weight = kinds.count(_SHARED), self._weights[probe]
        if probe == len(self._shared):
            self._own += kinds.count(_OWN) * weight
            self._shared.append(shared)
        else:
            self._copied += (self._shared[probe] - shared) * weight
            self._shared[probe] = shared


def _place_probes(maps: bytes) -> "tuple[array[int], array[float]]":
    """Each one's first page, and the bytes that each of its pages stands for.

    They lie evenly in each mapping. A vast one gets no more than a large one: it may be empty.
    """
    firsts, sizes = [], []
    for found in _WRITABLE.finditer(b"\n" + maps):
        start, end = int(found[1], 16), int(found[2], 16)
        if end - start >= max(_SMALLEST_MAPPING, _RUN * _PAGE):
            firsts.append(start // _PAGE)
            sizes.append((end - start) // _PAGE)
    most = _MOST_PROBES
    while most > 1 and sum(min(most, size // _RUN) for size in sizes) > _MOST_PROBES:
        most = most * 3 // 4
    pages, weights = array("q"), array("d")
    for first, size in zip(firsts, sizes, strict=True):
        count = min(most, size // _RUN)
        step = size // count
        start = first + (size - count * step + step - _RUN) // 2
        pages.extend(range(start, start + count * step, step))
        weights.extend([size * _PAGE / (count * _RUN)] * count)
    return pages, weights
