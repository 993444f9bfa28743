"""The file of a trace: a JSON array that is complete after every write, and of bounded size."""

import errno
import fcntl
import json
import multiprocessing
import os
from typing import Any

from ..._base import log
from ..._base.descriptors import Descriptor
from ..._base.interrupts import ignoring, is_interrupt
from .. import proc

LARGEST = 32 << 20  # bytes; then the file is moved to PATH.1, and another is begun
_END = b"\n]\n"
_FIRST_PID = os.getpid()


class TraceFile:
    """A failure gets one warning, and closes the file for good."""

    def __init__(self, path: str) -> None:
        self.headers: list[Any] = []  # the events that each file needs, which name the tracks
        self.descriptor: Descriptor | None = None
        rank = log.rank()
        is_child = os.getpid() != _FIRST_PID or multiprocessing.parent_process() is not None
        own = _tagged(path, f"pid{os.getpid()}")
        self._path = _tagged(path, f"rank{rank}") if rank else own if is_child else path
        try:
            if os.path.realpath(path) in proc.open_files().values():  # as /dev/stdout is
                raise OSError(errno.EBUSY, "the job has it open for something else")
            try:
                self._open()
            except BlockingIOError:  # another process is writing to it
                self._path = own
                self._open()
        except OSError as error:
            self._give_up(error)

    def append(self, events: list[Any]) -> None:
        try:
            if self.descriptor is not None and os.fstat(self.descriptor.fd).st_size >= LARGEST:
                os.replace(self._path, f"{self._path}.1")
                self._open()
                events = self.headers + events
            if self.descriptor is not None:
                lines = (json.dumps(each, separators=(",", ":")) for each in events)
                _append(self.descriptor.fd, ",\n".join(lines).encode())
        except OSError as error:
            self._give_up(error)

    def _open(self) -> None:
        # Without O_NONBLOCK, a FIFO that nobody reads would hang the job.
        file = Descriptor(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
        try:
            fcntl.flock(file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems have no locks, and do without
            if isinstance(error, BlockingIOError) or is_interrupt(error):
                raise
        os.ftruncate(file.fd, 0)
        _write(file.fd, b"[" + _END, 0)
        self.descriptor = file

    def _give_up(self, error: OSError) -> None:
        if is_interrupt(error):
            raise error
        fate = "The trace ends here" if self.descriptor else "There is no trace"
        self.descriptor = None
        log.logger.warning(
            "%s: cannot write the trace to %r: %s. %s, and the job goes on. Set SHMPOOL_TRACE to"
            " a file of its own, in a folder that exists, can be written and has room.",
            *(log.process_name(), self._path, error.strerror, fate),
        )


def _tagged(path: str, tag: str) -> str:
    """A directory or a device gets no tag, so that it is refused in every process alike."""
    is_file = os.path.isfile(path) or not (path.endswith("/") or os.path.exists(path))
    stem, extension = os.path.splitext(path)
    return f"{stem}.{tag}{extension}" if is_file else path


def _append(fd: int, events: bytes) -> None:
    end = max(1, os.fstat(fd).st_size - len(_END))
    try:
        _write(fd, (b",\n" if end > 1 else b"\n") + events + _END, end)
    except OSError:
        with ignoring(OSError):  # what was written before stays a valid trace
            os.ftruncate(fd, end + len(_END))
            _write(fd, _END, end)
        raise


def _write(fd: int, data: bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, data[done:], offset + done)
