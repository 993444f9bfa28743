"""Whether the file system of the `directory` setting can back a pool."""

import os
import re
from pathlib import Path

from . import _core

# These write every change to a new place, so the space that fallocate set aside is not used.
_COPY_ON_WRITE = frozenset({"bcachefs", "btrfs", "zfs"})
_REMEDY = (
    "Choose a directory on tmpfs, such as /dev/shm, or unset directory (SHMPOOL_DIR) to use a"
    " memfd."
)


def check(directory: str) -> str | None:
    """Return a warning if a pool in `directory` would work without its space being certain.

    Raises:
        ValueError: The directory's file system cannot hold a pool.
    """
    kind = _file_system(directory)
    if kind == "hugetlbfs":
        problem = "can be reserved and mapped only in whole huge pages"
    elif not _core.can_reserve_in(os.fsencode(directory)):
        problem = "cannot reserve space in advance (it does not support fallocate)"
    elif kind in _COPY_ON_WRITE:
        return (
            f"shmpool: the pool's directory {directory!r} is on {kind}, which reserves no space for"
            " rewriting a file. If it fills up, a process that writes a batch dies of a bus error."
            f" {_REMEDY}"
        )
    else:
        return None
    raise ValueError(
        f"shmpool could not create its pool in {directory!r}: that directory is on {kind}, which"
        f" {problem}. {_REMEDY}"
    )


def _file_system(directory: str) -> str:
    # By the mount's number, because a path can also match mounts that others have covered.
    fd = os.open(directory, os.O_PATH)
    try:
        number = re.search(rb"^mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{fd}").read_bytes(), re.M)
    finally:
        os.close(fd)
    mounts = Path("/proc/self/mountinfo").read_bytes()
    mount = number and re.search(rb"^%s .*? - (\S+)" % number[1], mounts, re.M)
    return os.fsdecode(mount[1]) if mount else "a file system of unknown type"
