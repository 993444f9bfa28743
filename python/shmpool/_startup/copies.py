"""The files in memory that hold a dataset's pickle and the copies of its large arrays."""

import collections
import contextlib
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .._base import _core, sealed_files
from .._base.descriptors import Identity, ReadableFile, reopen
from .._base.errors import OutOfSharedMemoryError
from .._base.runtime import runtime
from .arrays import Array, Data, DatasetArray

_ALIGNMENT = 64
_COMPARED_AT_ONCE = 256 << 10  # which stays in the processor's cache


class ProgramsFile(NamedTuple):
    """A file that the program has mapped.

    Only the worker opens it, since a process loses its POSIX locks when it closes any descriptor.
    """

    name: str
    descriptor: str  # the trainer's, in /proc, for a file that has lost its name
    identity: Identity

    def open(self) -> ReadableFile:
        for path in (self.name, self.descriptor):
            with contextlib.suppress(PermissionError):
                if (file := reopen(path, self.identity)) is not None:
                    return file
        raise RuntimeError(
            f"shmpool could not map {self.name} in a worker, because that file has been removed or"
            " replaced, and the trainer has closed its memmap. Keep it open while the loader runs."
        )


class Place(NamedTuple):
    """Where a worker finds an array's elements."""

    file: ReadableFile | ProgramsFile
    start: int
    size: int
    strides: tuple[int, ...]


class Output(contextlib.ExitStack):
    """Takes one snapshot. After a shortage it only counts, so that the error can give the size.

    An array is not copied again if it equals its counterpart among the previous snapshot's parts.
    """

    def __init__(self, previous_parts: Iterable[object]) -> None:
        super().__init__()
        self.size = 0
        self.pickled = sealed_files.create("shmpool-pickle")
        self._pickle = self.enter_context(sealed_files.Writer(self.pickled, seals=False))
        self._copies = self.enter_context(
            sealed_files.Writer(sealed_files.create("shmpool-dataset"))
        )
        self.shortage: OutOfSharedMemoryError | None = None
        self.callback(self._raise_shortage)
        # Each is offered once, so that a worker's write to one array never shows in another.
        self._previous: dict[int, collections.deque[tuple[ReadableFile, int]]] = {}
        for part in previous_parts:
            if type(part) is Place and isinstance(part.file, ReadableFile):
                alike = self._previous.setdefault(part.size, collections.deque())
                alike.append((part.file, part.start))

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.shortage is None:
            try:
                self._pickle.write(data)
            except OutOfSharedMemoryError as shortage:
                self.shortage = shortage

    def store(self, shared: DatasetArray) -> Place:
        size = shared.array.nbytes
        self.size += size
        if candidates := self._previous.get(size):
            file, start = candidates.popleft()
            if _holds(file, start, shared):
                return Place(file, start, size, shared.strides)
        if self.shortage is None:
            try:
                if size > 1 << 24:  # at once, before most of it has been written in small chunks
                    runtime.headroom().require(size, size)
                self._copies.align(_ALIGNMENT)
                for chunk in shared.chunks():
                    self._copies.write(chunk)
            except OutOfSharedMemoryError as shortage:
                self.shortage = shortage
        return Place(self._copies.file, self._copies.size - size, size, shared.strides)

    def _raise_shortage(self) -> None:
        if self.shortage is not None:
            raise self.shortage


def _holds(file: ReadableFile, start: int, shared: DatasetArray) -> bool:
    fd = file.fd
    for chunk in shared.chunks():
        for offset in range(0, len(chunk), _COMPARED_AT_ONCE):
            piece = chunk.data[offset : offset + _COMPARED_AT_ONCE]
            # Unlike == on a memoryview, startswith compares with memcmp.
            if not os.pread(fd, len(piece), start + offset).startswith(piece):
                return False
        start += len(chunk)
    return True


class Places(dict[ReadableFile, Array]):
    """A worker's mappings. A write to one goes to a copy of the page, which only it sees."""

    def __missing__(self, file: ReadableFile) -> Array:
        return self.setdefault(file, _map(file, 0, os.fstat(file.fd).st_size))

    def map(self, place: Place) -> Data:
        file, start, size, strides = place
        if isinstance(file, ProgramsFile):  # anew for each array, since two may overlap
            return _map(file.open(), start, size), strides
        return self[file][start : start + size], strides


def _map(file: ReadableFile, start: int, size: int) -> Array:
    mapping = _core.PrivateMapping(file.fd, start, size, writable=True)
    return np.frombuffer(memoryview(mapping), np.uint8)
