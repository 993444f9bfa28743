"""How much memory is a process's own.

What a fork still shares with its parent is the parent's, so that the figures of a job's processes
add up. The kernel's answer, in smaps, keeps a process from mapping or unmapping anything while it
is worked out. Pagemap can be read a few microseconds at a time.
"""

import math
import mmap
import os
import re
import time
from collections.abc import Iterator

from ..._base import _core
from ..._base.interrupts import ignoring
from .. import proc

_PROBES = 1024  # about how many runs of pages a pass reads, beyond one for each mapping
_PRIVATE_DATA = re.compile(rb"^(\w+)-(\w+) rw-p", re.MULTILINE)
_FORKED_WITHOUT_EXEC = 0x40  # among a process's flags
# The top byte of the entry for an anonymous page that no other process has, and that one has.
_EXCLUSIVE, _SHARED = 0x81, 0x80


def private_bytes(pid: int) -> int:
    """It is exact up to 16 GiB of writable mappings, and from a sample beyond."""
    memory = PrivateMemory(pid, run=4096)
    memory.advance(math.inf)
    return memory.bytes or 0


class PrivateMemory:
    """Follows one process in short steps, each of which goes on where the last one stopped."""

    def __init__(self, pid: int | str = "self", run: int = 64) -> None:
        self._pid, self._run = pid, run
        self._probes: Iterator[tuple[int, int, float]] | None = None  # that this pass has left
        # New memory shows after each step, and copies of the parent's pages after each pass.
        self.bytes: int | None = None  # until the first pass has ended

    def advance(self, seconds: float) -> None:
        anonymous = _core.anonymous_bytes(f"/proc/{self._pid}")
        if self._probes is None:
            self._at_start, self._sum, self._parent = anonymous, 0.0, _forked_from(self._pid)
            self._probes = _probes_of(self._pid, self._run)
        own: float | None = self._at_start  # if it is no fork, or has no pagemap
        with ignoring(OSError):
            own = self._read(self._probes, seconds) if self._parent else own
        if own is not None:
            self._probes, self.bytes = None, (least := min(self._at_start, int(own)))
            self._least, self._inherited = least, self._at_start - least
        if self.bytes is not None:  # what has gone since the last pass may have been the parent's
            self.bytes = max(self._least, anonymous - self._inherited)

    def _read(self, probes: Iterator[tuple[int, int, float]], seconds: float) -> float | None:
        """Returns the sum at the end of the pass."""
        # A process with forks of its own shares pages downwards too. Those are its own, and can be
        # told by the parent, which shares nothing at that address.
        other = self._parent if any(map(_forked_from, _children_of(self._pid))) else None
        deadline = time.monotonic() + seconds
        with (
            open(f"/proc/{self._pid}/pagemap", "rb", buffering=0) as own,
            open(f"/proc/{other or self._pid}/pagemap", "rb", buffering=0) as parents,
        ):
            for first, count, weight in probes:
                pages = os.pread(own.fileno(), 8 * count, 8 * first)[7::8]
                self._sum += weight * pages.count(_EXCLUSIVE)
                if other and _SHARED in pages:
                    theirs = os.pread(parents.fileno(), 8 * count, 8 * first)[7::8].ljust(count)
                    pairs = zip(pages, theirs, strict=False)
                    self._sum += weight * sum(a == _SHARED != b for a, b in pairs)
                if time.monotonic() > deadline:
                    return None
        return self._sum


def _probes_of(pid: int | str, run: int) -> Iterator[tuple[int, int, float]]:
    """Each is its first page, its number of pages, and the bytes that one of them stands for.

    They lie evenly in each mapping. A vast one gets no more than a large one, as it may be empty.
    """
    found = _PRIVATE_DATA.findall(proc.read(f"/proc/{pid}/maps"))
    spans = [range(int(a, 16) // mmap.PAGESIZE, int(b, 16) // mmap.PAGESIZE) for a, b in found]
    wanted, most = [len(span) // run for span in spans if len(span) > run], _PROBES
    while most > 1 and sum(min(most, each) - 1 for each in wanted) > _PROBES:
        most = most * 3 // 4
    for span in spans:
        stride = max(run, -(-len(span) // most))
        for first in span[::stride]:
            covered = min(stride, span.stop - first)
            count = min(run, covered)
            yield first + (covered - count) // 2, count, covered / count * mmap.PAGESIZE


def _forked_from(pid: int | str) -> int | None:
    """The process that this one is a fork of, unless it has called exec since."""
    fields = proc.stat(pid)
    return int(fields[1]) if fields and int(fields[6]) & _FORKED_WITHOUT_EXEC else None


def _children_of(pid: int | str) -> list[int]:
    return proc.numbers(f"/proc/{pid}/task/{os.getpid() if pid == 'self' else pid}/children")
