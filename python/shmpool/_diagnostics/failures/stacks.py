"""Where a worker leaves its Python stack for the trainer: when it crashes, or when it is asked."""

import contextlib
import enum
import faulthandler
import os
import re
import sys
import traceback
from collections import Counter
from typing import Any

from ..._base import _core
from ..._base.descriptors import Descriptor

_REGION = 128 << 10
# From such a frame outwards, a stack only starts the worker or the thread.
_STARTER = re.compile(
    r'worker\.py", line \d+ in _worker_loop$|_loader/worker\.py", line \d+ in (run|start)$'
    r'|multiprocessing/(spawn|process)\.py", line \d+ in (_main|_bootstrap)$'
    r'|/threading\.py", line \d+ in (run|_bootstrap_inner)$|_PyEval_EvalFrame'
)


class Request(enum.IntEnum):
    """How far a worker has got with a request for its stack, as in csrc/pool/member.h."""

    NONE = 0
    MADE = 1
    WAITS_FOR_GIL = 2
    ANSWERED = 3


class Stacks:
    """A sparse file with two regions for each worker: one for its end, and one for its answers."""

    def __init__(self) -> None:
        self._file = Descriptor(_core.memfd("shmpool-stacks"))

    def capture(self, worker_id: int) -> None:
        """Its handlers are for the signals that end a process, so a healthy one never runs them."""
        with contextlib.suppress(OSError):
            # Opened anew to get a position of its own.
            self._own = Descriptor(os.open(f"/proc/self/fd/{self._file.fd}", os.O_WRONLY))
            os.lseek(self._own.fd, 2 * worker_id * _REGION, os.SEEK_SET)
            faulthandler.disable()  # or an inherited one would not install its handlers again
            faulthandler.enable(self._own.fd)

    def capture_start(self, worker_id: int) -> None:
        """For a spawned worker that has yet to unpickle its dataset, where exceptions end it."""
        self.capture(worker_id)
        stock = sys.excepthook

        def note(*failure: Any) -> None:
            text = "".join(traceback.format_exception(*failure)).encode(errors="replace")
            with contextlib.suppress(OSError):
                os.pwrite(self._file.fd, text[-_REGION:], 2 * worker_id * _REGION)
            stock(*failure)

        sys.excepthook = note

    def answer_requests(self, worker_id: int, pool: _core.Pool, member: _core.Member) -> None:
        with contextlib.suppress(OSError):
            offset = (2 * worker_id + 1) * _REGION
            _core.answer_stack_requests(pool, member, self._file.fd, offset, _REGION)

    def last_words(self, worker_id: int) -> str:
        return self._read(2 * worker_id)

    def answer(self, worker_id: int) -> str:
        return self._read(2 * worker_id + 1)

    def _read(self, region: int) -> str:
        dump = os.pread(self._file.fd, _REGION, region * _REGION).partition(b"\0")[0]
        text = dump.decode(errors="replace").partition("\nExtension modules:")[0].strip()
        return text if text.startswith("Traceback") else _tidy(text)


def _tidy(dump: str) -> str:
    """Puts the current thread first, joins threads that are alike, and drops the starters."""
    first, threads = [], Counter[str]()
    for part in dump.split("\n\n"):
        heading, *frames = part.split("\n")
        end = next((i for i, frame in enumerate(frames) if _STARTER.search(frame)), len(frames))
        kept = "".join(f"\n{frame}" for frame in frames[: max(1, end)])
        if heading.startswith("Thread"):
            threads[kept] += 1
        else:
            first.append(re.sub(r" 0x[0-9a-f]+", "", heading) + kept)
    others = [f"{count} other thread(s):{frames}" for frames, count in threads.items()]
    return "\n".join([*first, *others])
