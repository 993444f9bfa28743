"""Reading the kernel's small text files, and its lists of open files."""

import os

from .._base.interrupts import ignoring


def read(path: str) -> bytes:
    """Empty if the file is absent or not ours to read, or if its process has ended."""
    with ignoring(OSError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""


def numbers(path: str) -> list[int]:
    return [int(word) for word in read(path).split() if word.isdigit()]


def stat(pid: int | str) -> list[str]:
    """The fields that follow the process's name."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].decode().split()


def open_files(pid: int | str = "self") -> dict[str, str]:
    """The name of each, by its link in /proc. Unlike psutil's list, this has deleted files too."""
    found = {}
    for link in [f"/proc/{pid}/fd/{number}" for number in os.listdir(f"/proc/{pid}/fd")]:
        with ignoring(FileNotFoundError):  # it has been closed since
            found[link] = os.readlink(link)
    return found
