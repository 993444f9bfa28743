"""Each direction of a Pipe is a channel, which the reading end holds as a storage holds a block.

So a fork copies the hold, pickling the end sends it, and closing the end releases it. Unread
messages then outlive their sender, and come back when nobody is left who could read them.
"""

import contextlib
import fcntl
import os
import pickle
import socket
import sys
import termios
import weakref
from collections.abc import Callable
from multiprocessing import connection
from typing import Any, NamedTuple

from .. import _core, _errors, _log
from .._runtime import runtime
from .._transport import attachments, codec
from .._transport.destinations import Channel
from . import parcels
from .parcels import Parcel

_connection: Any = connection  # for its private names
_ENDS = "_shmpool_ends"  # the attribute in which a Connection keeps its channels
_PIPE_CAPACITY = 64 << 10
_NAMES_THE_CODEC = codec.__name__.encode()
_NO_CHANNEL = (_core.Shortage, _core.ForeignFile, _core.StaleHandle, OSError)


class Ends(NamedTuple):
    """A connection without channels still works. Its messages then belong to their sender."""

    reading: _core.Block | None = None
    writing: Channel | None = None
    peer: Callable[[], Any] = lambda: None  # the other end, if this process made the pipe


class _Unopened(bytes):
    """A message that has been read as bytes. It keeps its channel, and so its blocks."""

    channel: _core.Block | None

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


def channel_of(end: object) -> Channel | None:
    return getattr(end, _ENDS, _NO_ENDS).writing


def with_channels(stock: Callable[..., Any]) -> Callable[..., Any]:
    def pipe(duplex: bool = True) -> Any:
        first, second = stock(duplex)
        if runtime.choice.queues and (pool := runtime.open_sharing_pool()) is not None:
            runtime.release_what_is_over()
            with _errors.ignoring(*_NO_CHANNEL):
                capacity = runtime.part(_socket_capacity) if duplex else _PIPE_CAPACITY
                forth = _open_channel(pool, capacity)
                back = _open_channel(pool, capacity) if duplex else _NO_ENDS
                setattr(first, _ENDS, Ends(forth.reading, back.writing, weakref.ref(second)))
                setattr(second, _ENDS, Ends(back.reading, forth.writing, weakref.ref(first)))
        return first, second

    return pipe


def sending(stock: Callable[..., Any]) -> Callable[..., Any]:
    is_finalizing = sys.is_finalizing  # by then, this module's names may be gone

    def send(self: Any, obj: object) -> None:
        channel = None if is_finalizing() else getattr(self, _ENDS, _NO_ENDS).writing
        if channel is None or not parcels.may_replace(_connection._ForkingPickler):
            stock(self, obj)
        elif type(parcel := parcels.wrap(obj, channel)) is Parcel:
            write(stock, self, parcel, channel)
        else:
            self._send_bytes(parcel)  # an end has a channel to write to only while it is open

    return send


def write(put: Callable[..., Any], carrier: object, parcel: Parcel, channel: Channel) -> None:
    """For a `put` that may wait, as stock's would once the values had filled the pipe."""
    parcel.padding = channel.padding(parcel.size)
    try:
        put(carrier, parcel)
    except ConnectionError:
        parcel.unseal()
        raise


def receiving_bytes(stock: Callable[..., Any]) -> Callable[..., Any]:
    is_finalizing = sys.is_finalizing  # by then, this module's names may be gone

    def recv_bytes(self: Any, maxlength: int | None = None) -> Any:
        data = stock(self, maxlength)
        if not is_finalizing() and _NAMES_THE_CODEC in data[:64] and hasattr(self, _ENDS):
            data = _Unopened(data)
            data.channel = getattr(self, _ENDS).reading
        return data

    return recv_bytes


def closing(stock: Callable[..., Any]) -> Callable[..., Any]:
    is_finalizing = sys.is_finalizing  # by then, this module's names may be gone

    def _close(self: Any, *args: Any) -> None:
        if is_finalizing() or (ends := vars(self).pop(_ENDS, None)) is None:
            stock(self, *args)
            return
        try:
            if ends.reading is not None:
                _keep_for_other_readers(self._handle, ends.reading, ends.peer)
        finally:
            stock(self, *args)
        runtime.release_what_is_over()

    return _close


def connection_reducer(stock: Callable[..., Any]) -> Callable[..., Any]:
    def reduce_connection(end: Any) -> Any:
        reduced = stock(end)
        reading, writing, _ = getattr(end, _ENDS, _NO_ENDS)
        if reading is None and writing is None:
            return reduced
        fields = reading, writing and (vars(writing) | {"pool": writing.pool.address()})
        try:
            ends = codec.encode(fields, attachments.of_this_thread())
            if not isinstance(ends, bytes):
                ends = pickle.dumps(codec.Sealed(codec.seal(ends)))
        except _errors.OutOfSharedMemoryError:
            return reduced
        # As bytes, so that the connection arrives even if its channels cannot.
        return _rebuild_connection, (*reduced, ends)

    return reduce_connection


def _rebuild_connection(rebuild: Callable[..., Any], arguments: tuple[Any], ends: bytes) -> Any:
    end = rebuild(*arguments)
    with _errors.ignoring(codec.UndeliverableError, _errors.OutOfSharedMemoryError, *_NO_CHANNEL):
        reading, fields = pickle.loads(ends)
        writing = fields and Channel(**fields | {"pool": attachments.attach(fields["pool"])})
        setattr(end, _ENDS, Ends(reading, writing))
    return end


def _open_channel(pool: _core.Pool, capacity: int) -> Ends:
    block, is_logged = pool.open_channel(), runtime.wants_log()
    if is_logged:
        runtime.part(_TrafficReport)
    return Ends(block, Channel(pool, pool.owner_of(block), capacity, is_logged))


def _socket_capacity() -> int:
    """Asked of a new socket, since wrapping the pipe's own would give it the default time-out."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)


def _keep_for_other_readers(fd: int, channel: _core.Block, peer: Callable[[], Any]) -> None:
    """Unread messages must last while a duplicate of a descriptor that is closing can read them.

    The pipe's other end tells whether there is one anywhere. This process's are also sought.
    """

    def peer_is_alone() -> bool:
        end = peer()
        return end is None or end.closed or not _core.has_peer(end.fileno())

    with contextlib.suppress(OSError):
        if not any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4))):
            return
        runtime.hold_until(peer_is_alone, channel)
        identity = _as_reader(fd)
        for other in map(int, os.listdir("/proc/self/fd")):
            if other != fd and _as_reader(other) == identity:
                runtime.hold_until(lambda: _as_reader(other) != identity, channel)  # noqa: B023
                return


def _as_reader(fd: int) -> tuple[int, int] | None:
    """Both ends of a one-way pipe are the same file."""
    with contextlib.suppress(OSError):
        status = os.fstat(fd)
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
            return status.st_dev, status.st_ino
    return None


class _TrafficReport:
    """The log's line for a program whose pipes have carried more than a loader's indices."""

    def __init__(self) -> None:
        if runtime.made_sharing_pool:
            _log.at_exit(self._write, priority=1)

    @staticmethod
    def _write() -> None:
        messages, pooled, pickled = (
            runtime.sharing_pool.traffic() if runtime.sharing_pool else [0] * 3
        )
        if pooled or (messages and not runtime.patched_iterators):
            _log.info(
                f"pipes and queues carried {messages} message(s): {_errors.amount(pooled)} pooled,"
                f" {_errors.amount(pickled)} pickled"
            )


_NO_ENDS = Ends()
