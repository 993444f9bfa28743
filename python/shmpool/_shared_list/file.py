"""The sealed memfd behind a SharedList or a SharedDict.

It holds the records end to end. Then come the offset of each record and of the end of the last,
and then the number of records, all as 64-bit integers.
"""

import array
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._base import _core, sealed_files, shortages
from .._base.descriptors import ReadableFile
from .._base.errors import OutOfSharedMemoryError

_WORD = 8


class Contents(NamedTuple):
    data: memoryview
    offsets: memoryview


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


def read(file: ReadableFile, populate: bool) -> Contents:
    """Map the file. A list's maker populates its mapping, because the kernel reports a page that
    only one worker has mapped as that worker's private memory.
    """
    size = os.fstat(file.fd).st_size
    data = memoryview(_core.PrivateMapping(file.fd, 0, size, populate=populate))
    words = data.cast("Q")
    return Contents(data, words[-words[-1] - 2 : -1])
