"""Reading the kernel's small text files."""

import os

from .._base.interrupts import ignoring


def read(path: str) -> bytes:
    """Empty if the file is absent or not ours to read, or if its process has ended."""
    parts = []
    with ignoring(OSError):
        fd = os.open(path, os.O_RDONLY)
        try:
            while part := os.read(fd, 32 << 10):
                parts.append(part)
        finally:
            os.close(fd)
    return b"".join(parts)


def numbers(path: str) -> list[int]:
    return [int(word) for word in read(path).split() if word.isdigit()]
