"""How much memory is a process's own. Pages that it shares with its trainer are the trainer's.

The kernel's answer, in ``smaps``, takes about 25 ms for each GiB, and the process can map and unmap
nothing meanwhile. So this looks at a fixed sample of pages, a few microseconds at a time.
"""

import dataclasses
import mmap
import os
import re
import sys

from .._errors import ignoring
from . import proc

_PAGE = mmap.PAGESIZE
_RUN = 32  # pages in one probe
_MOST_PROBES = 1024
_SMALLEST_MAPPING = 256 << 10
_WRITABLE = re.compile(rb"\n([0-9a-f]+)-([0-9a-f]+) rw.p")
# The top byte of an entry in pagemap, for a page that is present and belongs to no file.
_SHARED, _OWN = 0x80, 0x81
_KNOWN_BITS = bytes(byte & 0xA1 for byte in range(256))


@dataclasses.dataclass(slots=True)
class _Probe:
    page: int
    weight: float  # the bytes that each of its pages stands for
    shared: int | None = None  # pages, when it was last read


def anonymous(pid: int | str) -> int:
    """With what is still shared after a fork. Zero for a process that has ended."""
    pages = proc.numbers(f"/proc/{pid}/statm")
    return (pages[1] - pages[2]) * _PAGE if pages else 0


def private(pid: int) -> int:
    footprint = Footprint(pid)
    footprint.advance(sys.maxsize)
    return footprint.private or 0


class Footprint:
    """Follows one process. `grown` counts from the start; `private` needs one whole pass first."""

    def __init__(self, pid: int | str) -> None:
        self._pid, self._probes = pid, _place_probes(pid)
        self._steps = 0
        self._own = self._shared = 0.0  # in the first pass
        self._copied = 0.0  # in the later ones
        self._first_anonymous = anonymous(pid)
        self._base: float | None = None
        self.grown = 0
        self.private: int | None = None

    def is_in_first_pass(self) -> bool:
        return self._steps < len(self._probes)

    def advance(self, probes: int) -> None:
        steps = range(self._steps, self._steps + min(probes, len(self._probes)))
        self._steps = steps.stop
        with ignoring(OSError):  # without pagemap, all of the memory counts as its own
            pagemap = os.open(f"/proc/{self._pid}/pagemap", os.O_RDONLY)
            try:
                for step in steps:
                    self._read(pagemap, self._probes[step % len(self._probes)])
            finally:
                os.close(pagemap)
        # A leak raises the total. A copy of a shared page does not, but the probes see it.
        total = anonymous(self._pid)
        self.grown = int(total - self._first_anonymous + self._copied)
        if self._base is None and not self.is_in_first_pass():
            self._base = (min(self._own, total) if self._shared else total) - self.grown
        if self._base is not None:
            self.private = max(0, min(total, int(self._base) + self.grown))

    def _read(self, pagemap: int, probe: _Probe) -> None:
        kinds = os.pread(pagemap, 8 * _RUN, 8 * probe.page)[7::8].translate(_KNOWN_BITS)
        shared = kinds.count(_SHARED)
        if probe.shared is None:
            self._own += kinds.count(_OWN) * probe.weight
            self._shared += shared * probe.weight
        else:
            self._copied += (probe.shared - shared) * probe.weight
        probe.shared = shared


def _place_probes(pid: int | str) -> list[_Probe]:
    """Evenly in each mapping. A vast one gets no more than a large one, since it may be empty."""
    found = _WRITABLE.findall(b"\n" + proc.read(f"/proc/{pid}/maps"))
    spans = [(int(start, 16), int(end, 16) - int(start, 16)) for start, end in found]
    spans = [(start // _PAGE, size // _PAGE) for start, size in spans if size >= _SMALLEST_MAPPING]
    most = _MOST_PROBES
    while most > 1 and sum(min(most, pages // _RUN) for _, pages in spans) > _MOST_PROBES:
        most = most * 3 // 4
    probes = []
    for first, pages in spans:
        if count := min(most, pages // _RUN):
            weight, middle = pages * _PAGE / (count * _RUN), (pages // count - _RUN) // 2
            probes += [_Probe(first + middle + pages * i // count, weight) for i in range(count)]
    return probes
