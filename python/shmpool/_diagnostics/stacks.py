"""Where a worker leaves its Python stack for the trainer: when it crashes, or when it is asked."""

import contextlib
import faulthandler
import os
import signal
import sys
import time
import traceback
from typing import Any

from .._descriptor import Descriptor
from .._runtime import runtime

_REGION = 128 << 10
# A process that has no handler for it ignores it, so it is safe to send at any time.
_REQUEST = signal.SIGURG


class Stacks:
    """A sparse file. Its first region takes stacks on request, and each worker has one more."""

    def __init__(self) -> None:
        # Not os.memfd_create, which conda's builds of Python lack.
        self._file = Descriptor(runtime.headroom().reserved_file(0))

    def capture(self, worker_id: int) -> None:
        with contextlib.suppress(OSError):
            # Opened anew to get a position of its own.
            self._own = Descriptor(os.open(f"/proc/self/fd/{self._file.fd}", os.O_WRONLY))
            os.lseek(self._own.fd, (worker_id + 1) * _REGION, os.SEEK_SET)
            faulthandler.disable()  # or an inherited one would not install its handlers again
            faulthandler.enable(self._own.fd)
            if signal.getsignal(_REQUEST) is signal.SIG_DFL:
                faulthandler.register(_REQUEST, self._file.fd)

    def capture_start(self, worker_id: int) -> None:
        """For a spawned worker that has yet to unpickle its dataset, where exceptions end it."""
        self.capture(worker_id)
        stock = sys.excepthook

        def note(*failure: Any) -> None:
            text = "".join(traceback.format_exception(*failure)).encode(errors="replace")
            with contextlib.suppress(OSError):
                os.pwrite(self._file.fd, text[-_REGION:], (worker_id + 1) * _REGION)
            stock(*failure)

        sys.excepthook = note

    def last_words(self, worker_id: int) -> str:
        return self._read(worker_id + 1)

    def ask(self, pid: int) -> str:
        """Empty if the worker does not answer, as when it is stopped or waits for a disk."""
        os.pwrite(self._file.fd, bytes(_REGION), 0)
        os.lseek(self._file.fd, 0, os.SEEK_SET)  # the workers share this position
        os.kill(pid, _REQUEST)
        stack = ""
        for _ in range(20):
            time.sleep(0.05)
            before, stack = stack, self._read(0)
            if stack and stack == before:
                break
        return stack

    def _read(self, region: int) -> str:
        dump = os.pread(self._file.fd, _REGION, region * _REGION).partition(b"\0")[0]
        return dump.decode(errors="replace").partition("\nExtension modules:")[0].strip()
