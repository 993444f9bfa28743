"""Whether the file system of the `directory` setting can back a pool."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

from . import log

# These write every change to a new place, so the space that fallocate set aside is not used.
_COPY_ON_WRITE = frozenset({"bcachefs", "btrfs", "zfs"})
_REMEDY = (
    "Choose a directory on tmpfs, such as /dev/shm, or unset directory (SHMPOOL_DIR) to use a"
    " memfd."
)


@contextlib.contextmanager
def checking(directory: str) -> Iterator[None]:
    """Around the creation of a pool there. It warns if the pool's space is not certain.

    Raises:
        ValueError: The directory's file system cannot hold a pool.
    """
    kind = _file_system(directory)
    refusal = f"shmpool could not create its pool in {directory!r}: that directory is on {kind},"
    if kind == "hugetlbfs":
        raise ValueError(f"{refusal} which can be used only in whole huge pages. {_REMEDY}")
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        problem = "cannot reserve space in advance (it does not support fallocate)"
        raise ValueError(f"{refusal} which {problem}. {_REMEDY}") from None
    if kind in _COPY_ON_WRITE:
        log.logger.warning(
            "shmpool: the pool's directory %r is on %s, which reserves no space for rewriting a"
            " file. If it fills up, a process that writes a batch dies of a bus error. %s",
            *(directory, kind, _REMEDY),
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
