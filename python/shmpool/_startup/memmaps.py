"""Which of a dataset's read-only memory maps its workers get by their files, and not as copies.

Stock's workers have copies, so nothing that happens to a file can reach them. A memmap therefore
goes by its file only if the trainer cannot write to that, or if stock's copies would not fit.

The file's name is not trusted, since another file may have taken it. The kernel says what is mapped
at the array's address, and the ``mmap`` object keeps a descriptor of that very file.
"""

import mmap
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from .._base.descriptors import Identity
from .._base.interrupts import ignoring
from .._diagnostics import proc
from .arrays import Array, DatasetArray
from .copies import Output, Place, ProgramsFile

_LEAST_BY_FILE = 64 << 10
_ALWAYS_COPIED = 64 << 20  # in all, so that labels are safe even beside files that do not fit
_MOST_MAPPINGS = 16384  # a quarter of what the kernel allows a process
_SHARED_READ_ONLY = re.compile(rb"^(\w+)-\w+ r--s (\w+) \S+ (\d+) +(.*)", re.MULTILINE)


class Memmaps:
    """Those of one snapshot. The large ones wait until the size of the whole is known."""

    def __init__(self) -> None:
        self.by_file: list[object] = []
        self.bytes_by_file = 0
        self._waiting: dict[int, tuple[DatasetArray, mmap.mmap]] = {}
        self._copied = 0

    def put_off(self, number: int, shared: DatasetArray) -> bool:
        """False if the array, which is that part of the snapshot, is to be copied now."""
        array = shared.array
        if array.nbytes < _LEAST_BY_FILE or len(self._waiting) >= _MOST_MAPPINGS:
            return False
        mapping = _mapping_under(array)
        if mapping is None or not memoryview(mapping).readonly or shared.dtype != array.dtype:
            return False
        if self._copied + array.nbytes <= _ALWAYS_COPIED:
            self._copied += array.nbytes
            return False
        self._waiting[number] = shared, mapping
        return True

    def place(self, output: Output, most_for_stock: int) -> dict[int, Place]:
        """Decide on those that were put off. `most_for_stock` is the most that stock could copy."""
        if not self._waiting:
            return {}
        size = output.size + sum(shared.array.nbytes for shared, _ in self._waiting.values())
        files, places = _mapped_files(unwritable_only=size <= most_for_stock), {}
        for number, (shared, mapping) in self._waiting.items():
            array, whole = shared.array, np.frombuffer(mapping, np.uint8)
            start, found = array.ctypes.data - whole.ctypes.data, files.get(whole.ctypes.data)
            is_as_on_stock = shared.ordered.flags.c_contiguous and array.flags.aligned
            # Stock closes a view's gaps. They stay only where stock would run out of memory.
            may_stay = is_as_on_stock or (size > most_for_stock and _is_forward_view(array))
            if found and may_stay and 0 <= start < len(whole):
                span = array.itemsize + int(np.dot(np.subtract(array.shape, 1), array.strides))
                places[number] = Place(found[0], found[1] + start, span, array.strides)
                self.by_file.append(mapping)
                self.bytes_by_file += array.nbytes
            else:
                places[number] = output.store(shared)
        return places


def _mapping_under(owner: Any) -> mmap.mmap | None:
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if type(owner) is mmap.mmap else None


def _is_forward_view(array: Array) -> bool:
    """Whether no stride is negative, and no two elements have a byte in common."""
    span = array.itemsize
    for stride, size in sorted(zip(array.strides, array.shape, strict=True)):
        if size > 1 and stride < span:
            return False
        span += (size - 1) * stride
    return True


def _mapped_files(unwritable_only: bool) -> dict[int, tuple[ProgramsFile, int]]:
    """By the address of each read-only mapping: its file, and where in the file it starts."""
    # By name and inode, since a file's device differs between the places in /proc that show one.
    opened: dict[tuple[str, int], dict[Identity, ProgramsFile]] = {}
    for link, path in proc.open_files(os.readlink("/proc/self")).items():
        is_wanted = not (unwritable_only and os.access(link, os.W_OK, effective_ids=True))
        if is_wanted and os.access(link, os.R_OK, effective_ids=True):
            with ignoring(OSError):  # another thread has closed it since
                file = ProgramsFile(path, link, Identity.of(link))
                opened.setdefault((file.name, file.identity.inode), {})[file.identity] = file
    found = {}
    maps = Path("/proc/self/maps").read_bytes() if opened else b""
    for address, offset, inode, name in _SHARED_READ_ONLY.findall(maps):
        files = list(opened.get((os.fsdecode(name), int(inode)), {}).values())
        if len(files) == 1:  # two file systems may have had one mount point
            found[int(address, 16)] = files[0], int(offset, 16)
    return found
