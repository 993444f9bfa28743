"""The sealed memfd behind a SharedList or a SharedDict, and what the two have in common.

It holds the records end to end. Then come the offset of each record and of the end of the last,
and then the number of records, all as 64-bit integers.
"""

import array
import os
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

from .._base import _core, sealed_files, shortages
from .._base.descriptors import ReadableFile
from .._base.errors import OutOfSharedMemoryError, amount

_WORD = 8
C = TypeVar("C", bound="Container")


class Container:
    """Multiprocessing sends it by its file's descriptor, and any other pickler by value."""

    # Slots, so that __dict__ has only what a user or a subclass adds.
    __slots__ = ("__dict__", "__weakref__", "_data", "_file")
    _data: memoryview
    _file: ReadableFile
    _open: Callable[..., None]  # takes the file, and whether to populate its mapping

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, cls._by_handle)

    def __repr__(self: Any) -> str:
        count = f"{len(self):,} item{'' if len(self) == 1 else 's'}"
        return f"<{type(self).__name__} of {count}, in {amount(len(self._data))} of shared memory>"

    def _by_handle(self) -> tuple[Any, ...]:
        return opened, (type(self), self._file, False), vars(self)


def opened(kind: type[C], descriptor: ReadableFile, populate: bool = True) -> C:
    made = kind.__new__(kind)
    made._open(descriptor, populate)
    return made


def create() -> ReadableFile:
    return sealed_files.create("shmpool-list")


def of(records: Iterable[bytes], kind: str) -> ReadableFile:
    made = create()
    fill(made, records, kind)
    return made


def fill(file: ReadableFile, records: Iterable[Any], kind: str) -> None:
    """Write the records and seal the file. If that fails, it is sealed empty.

    `kind` is the name of the public class, for the error.
    """
    offsets = array.array("Q", [0])
    writer = sealed_files.Writer(file)
    try:
        with writer:
            for record in records:
                writer.write(record)
                offsets.append(writer.size)
            writer.align(_WORD)
            offsets.append(len(offsets) - 1)
            writer.write(offsets)
    except OutOfSharedMemoryError as shortage:
        raise shortages.reworded(shortage, f"grow a {kind} to {{}}", writer.size) from None


def read(file: ReadableFile, populate: bool) -> tuple[memoryview, memoryview]:
    """Its bytes and its offsets. A list's maker populates its mapping, because the kernel reports a
    page that only one worker has mapped as that worker's private memory.
    """
    size = os.fstat(file.fd).st_size
    data = memoryview(_core.PrivateMapping(file.fd, 0, size, populate=populate))
    words = data.cast("Q")
    return data, words[-words[-1] - 2 : -1]
