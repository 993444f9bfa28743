"""Where a crashing worker leaves its Python stack for the trainer."""

import contextlib
import faulthandler
import os

from .. import _pool
from .._descriptor import Descriptor

_SLOT = 128 << 10


class Stacks:
    """A sparse file with a slot for each worker."""

    def __init__(self) -> None:
        # Not os.memfd_create, which conda's builds of Python lack.
        self._file = Descriptor(_pool.memory().reserved_file(0))

    def capture(self, worker_id: int) -> None:
        # Opened anew to get a position of its own, and left open for the life of the worker.
        with contextlib.suppress(OSError):
            fd = os.open(f"/proc/self/fd/{self._file.fd}", os.O_WRONLY)
            os.lseek(fd, worker_id * _SLOT, os.SEEK_SET)
            faulthandler.disable()  # or an inherited one would not install its handlers again
            faulthandler.enable(fd)

    def read(self, worker_id: int) -> str:
        dump = os.pread(self._file.fd, _SLOT, worker_id * _SLOT).partition(b"\0")[0]
        return dump.decode(errors="replace").partition("\nExtension modules:")[0].strip()
