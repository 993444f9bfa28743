"""Files in memory that are written once, within the memory limit, and then sealed."""

import fcntl
import io
import mmap
import os
import pickle
from collections.abc import Callable
from typing import Any

from . import _core
from .descriptors import ReadableFile
from .interrupts import ignoring
from .runtime import runtime

_STEP = 1 << 20  # the most that is gathered, so that no second copy builds up in private memory
_ADD_SEALS, _GET_SEALS, _ALL_SEALS = 1033, 1034, 0xF  # conda's builds of Python lack their names


def create(name: str) -> ReadableFile:
    return ReadableFile(_core.memfd(name))


def is_sealed(file: ReadableFile) -> bool:
    return fcntl.fcntl(file.fd, _GET_SEALS) & _ALL_SEALS == _ALL_SEALS


class Writer:
    """Fills an empty file inside a ``with``, and seals it. After an exception it is left empty.

    Raises:
        OutOfSharedMemoryError: The bytes that `size` counts do not fit.
    """

    def __init__(self, file: ReadableFile, seals: bool = True) -> None:
        self.file, self._seals = file, seals
        self.size = 0
        self._written = 0
        self._gathered = bytearray()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self._append(self._gathered)
        finally:
            if failure is not None or self._written < self.size:
                os.ftruncate(self.file.fd, 0)  # at once, since a traceback keeps the file open
            if self._seals:
                fcntl.fcntl(self.file.fd, _ADD_SEALS, _ALL_SEALS)

    def write(self, data: Any) -> None:
        """`data` is a contiguous buffer, and is not read after this returns."""
        if type(data) is not bytes:
            data = pickle.PickleBuffer(data).raw()
        self.size += len(data)
        if len(self._gathered) + len(data) < _STEP:
            self._gathered += data
        else:
            gathered, self._gathered = self._gathered, bytearray()
            self._append(gathered)
            self._append(data)

    def align(self, unit: int) -> None:
        self.write(bytes(-self.size % unit))

    def rewind(self, size: int) -> None:
        """Drop all that was written past `size`."""
        del self._gathered[max(0, size - self._written) :]
        self.size, self._written = size, min(size, self._written)
        os.ftruncate(self.file.fd, self._written)

    def _append(self, data: bytes | bytearray | memoryview) -> None:
        fd, rest = self.file.fd, memoryview(data)
        if rest:
            runtime.headroom().reserve(fd, self._written, len(rest), self.size)
        while rest:
            count = os.pwrite(fd, rest[: 16 * _STEP], self._written)
            self._written, rest = self._written + count, rest[count:]


class Reader(io.RawIOBase):
    """Keeps a position of its own, since other processes share that of the descriptor.

    With `frees`, the memory of what has been read goes back, so the file must not be sealed.
    """

    def __init__(
        self, file: ReadableFile, frees: bool = False, on_end: Callable[[], object] = int
    ) -> None:
        self._file, self._frees, self._on_end = file, frees, on_end
        self._size = os.fstat(file.fd).st_size
        self._position = self._freed = 0

    def buffered(self) -> io.BufferedReader:
        """It reads little ahead, so that `on_end` is called no sooner than a pipe would empty."""
        return io.BufferedReader(self, 8192)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._file.fd, [memoryview(buffer)[: 4 * _STEP]], self._position)
        self._position += count
        if self._frees and (size := (self._position - self._freed) // _STEP * _STEP):
            fd = self._file.fd
            with ignoring(OSError), mmap.mmap(fd, size, offset=self._freed) as pages:
                pages.madvise(mmap.MADV_REMOVE)
            self._freed += size
        if count and self._position == self._size:
            self._on_end()
        return count
