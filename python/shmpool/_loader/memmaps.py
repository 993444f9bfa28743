"""Finding the file behind an array that is a read-only memory map.

The file's name is not trusted, since another file may have taken it. The kernel says what is mapped
at the array's address, and the ``mmap`` object keeps a descriptor of that very file.
"""

import fcntl
import mmap
import os
import re
import resource
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._descriptor import Identity, ReadableFile


class Place(NamedTuple):
    file: ReadableFile
    start: int


class _Name(NamedTuple):
    """A file as /proc shows it. Its device differs between the places that show one."""

    path: bytes
    inode: int


class MappedFiles:
    """The files that have been found for one dataset."""

    def __init__(self) -> None:
        self._mappings: dict[mmap.mmap, Place | None] = {}
        self._files: dict[_Name, ReadableFile | None] = {}
        self._open: dict[_Name, dict[Identity, int]] = {}

    def locate(self, array: np.ndarray[Any, Any]) -> Place | None:
        """Where its first element is, unless its bytes may differ from those of a file."""
        mapping = _mapping_under(array)
        if mapping is None:
            return None
        whole = np.frombuffer(mapping, np.uint8)
        start = array.ctypes.data - whole.ctypes.data
        if whole.flags.writeable or not 0 <= start < len(whole):
            return None
        if mapping not in self._mappings:
            self._mappings[mapping] = self._place_at(whole.ctypes.data)
        place = self._mappings[mapping]
        return place and Place(place.file, place.start + start)

    def _place_at(self, address: int) -> Place | None:
        line = rb"\n%08x-\w+ r--s (\w+) \S+ (\d+) +(.*)" % address
        if (found := re.search(line, b"\n" + Path("/proc/self/maps").read_bytes())) is None:
            return None
        name = _Name(found[3], int(found[2]))
        if name not in self._files:
            self._files[name] = self._duplicate(name)
        file = self._files[name]
        return None if file is None else Place(file, int(found[1], 16))

    def _duplicate(self, name: _Name) -> ReadableFile | None:
        if name not in self._open:
            self._open = _open_files()
        if len(self._open.get(name, ())) != 1:  # two file systems may have had one mount point
            return None
        [(identity, fd)] = self._open[name].items()
        try:
            file = ReadableFile(os.dup(fd))
        except OSError:
            return None
        # Half of the descriptors are left to the program.
        is_spare = file.fd < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        return file if is_spare and Identity.of(file.fd) == identity else None


def _mapping_under(owner: Any) -> mmap.mmap | None:
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if type(owner) is mmap.mmap else None


def _open_files() -> dict[_Name, dict[Identity, int]]:
    """A descriptor of each file that this process can read."""
    files: dict[_Name, dict[Identity, int]] = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            path, identity = os.readlink(b"/proc/self/fd/%d" % fd), Identity.of(fd)
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        except OSError:  # it has been closed since, as the listing's own has
            continue
        if not flags & (os.O_WRONLY | os.O_PATH):
            files.setdefault(_Name(path, identity.inode), {})[identity] = fd
    return files
