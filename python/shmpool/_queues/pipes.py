"""Each direction of a Pipe is a channel, which the reading end holds as a storage holds a block.

So a fork copies the hold, pickling the end sends it, and closing the end releases it. Unread
messages then outlive their sender, and come back when nobody is left who could read them.
"""

import fcntl
import functools
import io
import pickle
import socket
import sys
import termios
from collections.abc import Callable
from multiprocessing import connection, queues
from typing import Any

from .. import _core, _errors, _log
from .._interrupts import ignoring
from .._runtime import runtime
from .._transport import attachments, codec
from .._transport.destinations import Channel
from . import duplicates, messages
from .messages import EncodedItem

_connection: Any = connection  # for its private names
# A Connection keeps its channels in these attributes. One without them still works, and its
# messages then belong to their sender.
_READING, _WRITING = "_shmpool_reading", "_shmpool_writing"
_PIPE_CAPACITY = 64 << 10
_NAMES_THE_CODEC = codec.__name__.encode()
_NO_CHANNEL = (_core.Shortage, _core.ForeignFile, _core.StaleHandle, OSError)


class _WithChannel(bytes):
    """A message with shared tensors that the program has read as bytes. It keeps its channel."""

    channel: _core.Block

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


class _Received(io.BytesIO):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._data = data
        self.seek(0, io.SEEK_END)

    def getvalue(self) -> bytes:
        return self._data


def channel_of(end: object) -> Channel | None:
    return getattr(end, _WRITING, None)


def unread_bytes(fd: int, request: int = termios.FIONREAD) -> int:
    return int.from_bytes(fcntl.ioctl(fd, request, b"\0\0\0\0"), sys.byteorder)


def with_channels(stock: Callable[..., Any]) -> Callable[..., Any]:
    def pipe(duplex: bool = True) -> Any:
        first, second = stock(duplex)
        if runtime.choice.queues and (pool := runtime.open_sharing_pool()) is not None:
            runtime.release_what_is_over(if_due=True)
            is_logged = runtime.part(_TrafficReport).is_wanted()
            with ignoring(*_NO_CHANNEL):
                for reader, writer in ((first, second), (second, first))[: 1 + bool(duplex)]:
                    block = pool.open_channel()
                    setattr(reader, _READING, block)
                    setattr(
                        writer, _WRITING, Channel(pool, pool.owner_of(block), duplex, is_logged)
                    )
        return first, second

    return pipe


def sending(stock: Callable[..., Any]) -> Callable[..., Any]:
    is_finalizing = sys.is_finalizing  # by then, this module's names may be gone

    def send(self: Any, obj: object) -> None:
        channel = None if is_finalizing() else getattr(self, _WRITING, None)
        if channel is None or not messages.may_replace(_connection._ForkingPickler):
            stock(self, obj)
        elif type(encoded := messages.encode(obj, channel)) is EncodedItem:
            write(self, encoded, channel)
        else:
            self._send_bytes(encoded)  # an end has a channel to write to only while it is open

    return send


def write(end: Any, encoded: EncodedItem, channel: Channel) -> None:
    """On stock, values fill the pipe and so hold their sender back. Here padding does that.

    A message is padded only if the one before is unread, and so much that one such fits. That is
    always far less than stock would have written, so a sender waits only where it does on stock.
    """
    padding = 0
    request = termios.TIOCOUTQ if channel.is_socket else termios.FIONREAD
    if encoded.value_bytes and unread_bytes(end.fileno(), request):
        capacity = _socket_capacity() if channel.is_socket else _PIPE_CAPACITY
        padding = min(encoded.value_bytes // 4, capacity * 3 // 5)
    try:
        end._send_bytes(encoded.commit(padding))
    except ConnectionError:
        encoded.withdraw()
        raise


def receiving_bytes(stock: Callable[..., Any]) -> Callable[..., Any]:
    is_finalizing = sys.is_finalizing  # by then, this module's names may be gone

    def _recv_bytes(self: Any, maxsize: int | None = None) -> Any:
        """A program that asks for the bytes may keep, drop or forward them, or load them twice."""
        received = stock(self, maxsize)
        if received is None or is_finalizing() or _NAMES_THE_CODEC not in received.getvalue()[:64]:
            return received
        if not hasattr(self, _READING) or _is_about_to_load(sys._getframe(1)):
            return received
        data = codec.as_ordinary_pickle(received.getvalue())
        if data is None:
            data = _WithChannel(received.getvalue())
            data.channel = getattr(self, _READING)
        return None if maxsize is not None and len(data) > maxsize else _Received(data)

    return _recv_bytes


def closing(stock: Callable[..., Any]) -> Callable[..., Any]:
    is_finalizing = sys.is_finalizing  # by then, this module's names may be gone

    def _close(self: Any, *args: Any) -> None:
        if is_finalizing():
            stock(self, *args)
            return
        vars(self).pop(_WRITING, None)
        if (channel := vars(self).pop(_READING, None)) is None:
            stock(self, *args)
        else:
            duplicates.close_reading_end(self._handle, channel, lambda: stock(self, *args))
        runtime.release_what_is_over(if_due=True)

    return _close


def connection_reducer(stock: Callable[..., Any]) -> Callable[..., Any]:
    def reduce_connection(end: Any) -> Any:
        reduced = stock(end)
        reading, writing = getattr(end, _READING, None), channel_of(end)
        if reading is None and writing is None:
            return reduced
        fields = reading, writing and (vars(writing) | {"pool": writing.pool.address()})
        try:
            ends = codec.encode(fields, attachments.of_this_thread())
            if not isinstance(ends, bytes):
                ends = pickle.dumps(codec.Call(codec.receive, *codec.seal(ends)))
        except _errors.OutOfSharedMemoryError:
            return reduced
        # The channels go as bytes, so that the connection arrives even if they cannot.
        return _rebuild_connection, (*reduced, ends)

    return reduce_connection


def _rebuild_connection(rebuild: Callable[..., Any], arguments: tuple[Any], ends: bytes) -> Any:
    end = rebuild(*arguments)
    with ignoring(codec.UndeliverableError, _errors.OutOfSharedMemoryError, *_NO_CHANNEL):
        reading, fields = pickle.loads(ends)
        if reading is not None:
            setattr(end, _READING, reading)
        if fields is not None:
            setattr(end, _WRITING, Channel(**fields | {"pool": attachments.attach(fields["pool"])}))
    return end


def _is_about_to_load(caller: Any) -> bool:
    """Whether the bytes are for ``recv`` or a queue's ``get``, and so are never seen."""
    if caller.f_code.co_name == "recv":
        return True
    return caller.f_back is not None and caller.f_back.f_globals is vars(queues)


@functools.cache
def _socket_capacity() -> int:
    """A new socket is asked, since wrapping the pipe's own would give it the default time-out."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)


class _TrafficReport:
    """The log's line for a program whose pipes have carried more than a loader's indices."""

    def __init__(self) -> None:
        self._is_due = runtime.made_sharing_pool

    def is_wanted(self) -> bool:
        if (is_wanted := runtime.wants_log()) and self._is_due:
            self._is_due = False
            _log.at_exit(self._write, priority=1)
        return is_wanted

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
