"""What a worker tells its trainer, and the socket that carries it.

A packet socket delivers each packet whole or not at all, and needs no lock. So a worker can be
killed at any moment without leaving the trainer, or another worker, waiting on half a record.
"""

import collections
import enum
import os
import pickle
import selectors
import socket
import struct
from collections.abc import Callable
from multiprocessing import connection
from typing import Any, NamedTuple

from .._base.descriptors import Descriptor

_PACKET = 32 << 10
_BUFFER = 16 << 20  # the kernel may grant less
_HEADER = struct.Struct("<II?")  # the worker, the packet's place in its record, and if more follow


class Sent(NamedTuple):
    index: int | None  # type: ignore[assignment]  # None if the worker is answering a command
    message: tuple[Any, ...] | bytes  # the fields of a Message, or a short pickle with no views
    size: int  # the bytes that it takes in the pool
    figures: Any  # for the loader's watcher


class Failed(NamedTuple):
    """An error takes the batch's place. It needs no room in the pool."""

    index: int | None  # type: ignore[assignment]
    wrapper: bytes
    refused_bytes: int  # the size of the batch, if it failed for want of room


class Blocked(NamedTuple):
    """The worker is waiting for room, and for an answer to this request."""

    index: int  # type: ignore[assignment]
    request: int
    slot: int  # the worker's, in the pool
    size: int
    limit: str | None  # None if the batch would fit, but would leave too little for earlier ones


class Remark(NamedTuple):
    """For the log."""

    text: str


class Answer(enum.IntEnum):
    NONE = 0
    GO_FIRST = 1  # the trainer needs this batch now, so it may take the last of the room
    GO_AROUND = 2  # later batches fill the batch pool, so it goes through the sharing pool
    GIVE_UP = 3

    def to(self, request: int) -> int:
        return len(Answer) * request + self

    @staticmethod
    def read(cell: int, request: int) -> "Answer":
        asked, answer = divmod(cell, len(Answer))
        return Answer(answer) if asked == request else Answer.NONE


Record = Sent | Failed | Blocked | Remark
_KINDS = (Sent, Failed, Blocked, Remark)


class Readiness:
    """Waits for one descriptor in the way that multiprocessing does, so eventlet can take part."""

    def __init__(self, fd: int, event: int = selectors.EVENT_READ) -> None:
        self._selector = connection._WaitSelector()  # type: ignore[attr-defined]
        self._selector.register(fd, event)

    def within(self, seconds: float) -> bool:
        return bool(self._selector.select(seconds))


class Reader:
    def __init__(self) -> None:
        reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self._capacity = writer.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        reader.setblocking(False)
        writer.setblocking(False)
        self._socket, self.writer = Descriptor(reader.detach()), Descriptor(writer.detach())
        self._readiness = Readiness(self._socket.fd)
        self._packets: collections.deque[bytes] = collections.deque()
        self._parts = collections.defaultdict[int, list[bytes]](list)  # of each worker's record

    def longest_pickle(self, unread: int) -> int:
        """For a record, such that this many fit the socket. A short one is faster than a block."""
        share = self._capacity // (3 * max(1, unread))  # the kernel counts over twice the length
        return max(1 << 10, min(share, _PACKET // 2))

    def wake(self) -> None:
        try:
            os.write(self.writer.fd, b"\0")
        except BlockingIOError:
            return  # it has plenty to wake up to

    def peek(self, seconds: float) -> tuple[int, Record] | None:
        """The next record and its worker, until pop(). None if none is complete yet."""
        if not self._packets:
            if not self._readiness.within(seconds):
                return None
            # In one step of the interpreter, so that no signal handler's exception loses it.
            self._packets.extend(map(os.read, [self._socket.fd], [_PACKET]))
        packet = self._packets[0]
        if len(packet) >= _HEADER.size:
            worker_id, place, goes_on = _HEADER.unpack_from(packet)
            # By its place, so that it does no harm to look at a packet again after an interrupt.
            parts = self._parts[worker_id]
            parts[place:] = [packet[_HEADER.size :]]
            if not goes_on:
                kind, fields = pickle.loads(b"".join(parts))
                return worker_id, _KINDS[kind](*fields)
        self.pop()
        return None

    def pop(self) -> None:
        self._packets.popleft()

    def is_empty(self) -> bool:
        return not self._packets and not self._readiness.within(0)


def write(writer: Descriptor, worker_id: int, record: Record, give_up: Callable[[], bool]) -> None:
    data = pickle.dumps((_KINDS.index(type(record)), tuple(record)))
    room = _PACKET - _HEADER.size
    for place, start in enumerate(range(0, len(data), room)):
        end = start + room
        packet = _HEADER.pack(worker_id, place, end < len(data)) + data[start:end]
        while True:
            try:
                os.write(writer.fd, packet)
                break
            except BlockingIOError:
                if give_up():
                    return
                Readiness(writer.fd, selectors.EVENT_WRITE).within(0.1)
            except ConnectionError:  # the trainer has gone, which the worker is about to notice
                return
