"""Each direction of a Pipe is a channel, which the reading end holds as a storage holds a block.

So a fork copies the hold, pickling the end sends it, and closing the end releases it. Unread
messages then outlive their sender, and come back when nobody is left who could read them.
"""

import functools
import io
import pickle
import socket
import termios
from collections.abc import Callable
from multiprocessing import connection
from types import MethodType, SimpleNamespace
from typing import Any

from .._base import _core, pools
from .._base.descriptors import unread_bytes
from .._base.errors import OutOfSharedMemoryError
from .._base.interrupts import ignoring
from .._base.patching import Function, originals, patch, within
from .._base.runtime import runtime
from .._codec import attachments, messages
from .._codec.destinations import Channel
from . import duplicates, items
from .items import EncodedItem

_connection: Any = connection  # for its private names
# A Connection keeps its channels in these attributes. One without them still works, and its
# messages then belong to their sender.
_READING, _WRITING = "_shmpool_reading", "_shmpool_writing"
_MODULE = "multiprocessing.connection:"
_PIPE_CAPACITY = 64 << 10
_NAMES_THE_CODEC = messages.__name__.encode()
_NO_CHANNEL = (OutOfSharedMemoryError, _core.ForeignFile, _core.StaleHandle, OSError)


class _WithChannel(bytes):
    """A message with shared tensors that the program has read as bytes. It keeps its channel."""

    channel: _core.Block

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


def channel_of(end: object) -> Channel | None:
    return getattr(end, _WRITING, None)


@patch("queues", _MODULE + "Pipe")
def patch_pipe(duplex: bool = True, *, original: Function) -> Any:
    """Opens the pipe's channels."""
    first, second = original(duplex)
    if runtime.choice.queues and (pool := pools.open_sharing_pool()) is not None:
        pools.release_kept_blocks(if_due=True)
        with ignoring(*_NO_CHANNEL):
            for reader, writer in ((first, second), (second, first))[: 1 + bool(duplex)]:
                block = pool.open_channel()
                setattr(reader, _READING, block)
                setattr(writer, _WRITING, Channel(pool, pool.owner_of(block), duplex))
    return first, second


@patch(
    "queues",
    _MODULE + "Connection.send",
    *within(_MODULE, "_ForkingPickler Connection._send_bytes"),
    only="_check_closed _check_writable _send_bytes _ForkingPickler",
)
def patch_send(self: Any, obj: object, *, original: Function, is_finalizing: Function) -> None:
    """Encodes the item for the channel."""
    channel = None if is_finalizing() else getattr(self, _WRITING, None)
    if channel is None or not items.may_replace(_connection._ForkingPickler):
        original(self, obj)
    elif type(encoded := items.encode(obj, channel)) is EncodedItem:
        write(self, encoded, channel)
    else:
        self._send_bytes(encoded)  # an end has a channel to write to only while it is open


def write(end: Any, encoded: bytes | EncodedItem, channel: Channel) -> None:
    """On stock, values fill the pipe and so hold their sender back. Here padding does that.

    A message is padded only if the one before is unread, and so much that one such fits. That is
    always far less than stock would have written, so a sender waits only where it does on stock.
    """
    if isinstance(encoded, bytes):
        end.send_bytes(encoded)
        return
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


@patch("queues", _MODULE + "Connection.recv_bytes", _MODULE + "Connection._bad_message_length")
def patch_recv_bytes(
    self: Any, maxlength: int | None = None, *, original: Function, is_finalizing: Function
) -> Any:
    """Gives a program that reads a message as bytes an ordinary pickle, with the values in it.

    That program may keep, drop or forward the bytes, or load them twice.
    """
    data = original(self, maxlength)
    if is_finalizing() or _NAMES_THE_CODEC not in data[:64] or not hasattr(self, _READING):
        return data
    if (converted := messages.as_ordinary_pickle(data)) is None:
        converted = _WithChannel(data)
        converted.channel = getattr(self, _READING)
    if maxlength is not None and len(converted) > maxlength:
        self._bad_message_length()
    return converted


@patch(
    "queues",
    _MODULE + "Connection.recv_bytes_into",
    only="_check_closed _check_readable _recv_bytes",
)
def patch_recv_bytes_into(self: Any, buf: Any, offset: int = 0, *, original: Function) -> Any:
    """Does the same for a program that reads into a buffer."""

    def receive() -> io.BytesIO:
        received = io.BytesIO(self.recv_bytes())
        received.seek(0, io.SEEK_END)
        return received

    checks = {name: getattr(self, name) for name in ("_check_closed", "_check_readable")}
    end = SimpleNamespace(**checks, _recv_bytes=receive) if hasattr(self, _READING) else self
    return original(end, buf, offset)


def reader_of_messages(end: Any) -> Callable[[], bytes]:
    """For a queue, which loads a message at once, and so can use its values where they are."""
    if type(end) is not connection.Connection:
        return end.recv_bytes  # type: ignore[no-any-return]
    return MethodType(originals[_MODULE + "Connection.recv_bytes"], end)


@patch("queues", _MODULE + "Connection._close", _MODULE + "Connection._handle")
def patch_close(self: Any, *args: Any, original: Function, is_finalizing: Function) -> None:
    """Releases the channel."""
    if is_finalizing():
        original(self, *args)
        return
    vars(self).pop(_WRITING, None)
    if (channel := vars(self).pop(_READING, None)) is None:
        original(self, *args)
    else:
        duplicates.close_reading_end(self._handle, channel, lambda: original(self, *args))
    pools.release_kept_blocks(if_due=True)


@patch("queues", _MODULE + "reduce_connection")
def patch_reduce_connection(end: Any, *, original: Function) -> Any:
    """Sends the channel along with the pipe's end."""
    reduced = original(end)
    reading, writing = getattr(end, _READING, None), channel_of(end)
    if reading is None and writing is None:
        return reduced
    fields = reading, writing and (vars(writing) | {"pool": writing.pool.address()})
    try:
        ends = messages.encode(fields, attachments.of_this_thread())
        if not isinstance(ends, bytes):
            ends = pickle.dumps(messages.Call(messages.receive, *messages.commit(ends)))
    except OutOfSharedMemoryError:
        return reduced
    # The channels go as bytes, so that the connection arrives even if they cannot.
    return _rebuild_connection, (*reduced, ends)


def _rebuild_connection(rebuild: Callable[..., Any], arguments: tuple[Any], ends: bytes) -> Any:
    end = rebuild(*arguments)
    with ignoring(messages.UndeliverableError, *_NO_CHANNEL):
        reading, fields = pickle.loads(ends)
        if reading is not None:
            setattr(end, _READING, reading)
        if fields is not None:
            setattr(end, _WRITING, Channel(**fields | {"pool": attachments.attach(fields["pool"])}))
    return end


@functools.cache
def _socket_capacity() -> int:
    """A new socket is asked, since wrapping the pipe's own would give it the default time-out."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
