"""An object to a message and back, for batches, pipes and a child's arguments alike.

A message is a pickle and its views. csrc/codec/packer.h has the three kinds of view and the
loops over them.
"""

import copyreg
import functools
import io
import pickle
import types
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from .._base import _core
from .._base.interrupts import ignoring, is_interrupt
from . import attachments
from .buffers import PLUG_INS, REGISTERED, TOKEN, as_value, same
from .destinations import Destination, Ticket
from .plain import has_programs_hooks

ONE_VIEW = pickle.PROTO + b"\5" + pickle.NEXT_BUFFER + pickle.STOP


class Message(NamedTuple):
    handles: list[bytes]  # one for each run of its blocks that lie in one pool
    envelope: bytes  # the table of views and the pickle; empty if they are in the last block
    dtypes: list[Any]
    fallback: list[Any]  # how to rebuild the storages that torch itself shares
    tickets: list[Ticket]


class UndeliverableError(RuntimeError):
    """A message's blocks are gone, or their pool is out of reach."""


def encode(
    item: object, destination: Destination, wait_for_room: Callable[[], bool] | None = None
) -> bytes | _core.Packer:
    """Returns an ordinary pickle if that is short and names no view.

    A packer holds its blocks until it is committed. A batch's must be filled before that.
    A tensor that does not fit is tried again for as long as `wait_for_room` returns true.
    """
    return _core.encode(
        item, destination, destination.rules, destination.longest_pickle, wait_for_room
    )


def commit(packer: _core.Packer) -> Message:
    """From here on the message holds its blocks, until it is read or its owner is gone."""
    destination = packer.destination
    pools, handles, envelope = packer.commit(destination.owner_in)
    return Message(handles, envelope, packer.dtypes, packer.fallback, destination.tickets(pools))


def withdraw(message: Message) -> None:
    """For a message that nobody can have seen."""
    for handle in message.handles:
        with ignoring(_core.StaleHandle):
            _core.Unpacker().take(handle)


class Call:
    """Is pickled as a call of that function, which is made when the pickle is loaded."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def fail(error: Exception) -> NoReturn:
    """For a `Call` that takes the place of an item."""
    raise error


def receive(*fields: Any) -> Any:
    """Opens the message that has these fields."""
    delivery = Delivery(Message(*fields))
    try:
        return delivery.open()
    finally:
        delivery.unpacker.let_go()


def receive_values(handle: bytes, envelope: bytes) -> Any:
    """The same for a message with nothing shared in it, which `as_ordinary_pickle` can convert."""
    return receive([handle], envelope, [], [], [])


def as_ordinary_pickle(data: bytes) -> bytes | None:
    """If `data` calls `receive_values`: a pickle that has the values in it, in place of blocks.

    The bytes may come from a process that is not trusted, so no other call in them is made.
    """
    unpacker = _core.Unpacker()
    with ignoring(Exception):
        handle, envelope = _Arguments(io.BytesIO(data)).load()
        unpacker.take(handle)
        values, pickled = unpacker.open(envelope, [], [], _as_buffer)
        if not values:
            return bytes(pickled)
        return pickle.dumps(
            Call(functools.partial(pickle.loads, buffers=values), bytes(pickled)), 5
        )
    return None


class Delivery:
    """A message that is being opened. If an exception stops that, it can be opened again."""

    def __init__(self, message: Message) -> None:
        self.message = message
        self.unpacker = _core.Unpacker()
        self._tickets = list(message.tickets)
        self._storages: list[Any] = []

    def open(self) -> Any:
        message, unpacker = self.message, self.unpacker
        while self._tickets:
            attachments.redeem(self._tickets.pop())
        for handle in message.handles[unpacker.handles_taken :]:
            try:
                if not unpacker.take(handle):
                    attachments.attach(handle)
                    unpacker.take(handle)
            except (_core.StaleHandle, _core.ForeignFile, OSError) as error:
                if is_interrupt(error):
                    raise
                raise _undeliverable(error) from error
        for rebuild, arguments in message.fallback[len(self._storages) :]:
            self._storages.append(rebuild(*arguments))
        views, pickled = unpacker.open(message.envelope, message.dtypes, self._storages, as_value)
        return pickle.loads(pickled, buffers=views)


def _undeliverable(error: Exception) -> RuntimeError:
    reason = str(error)
    remedy = (
        "A message must be read once, and its sender must live until then, unless it is on a pipe"
        " or queue that was made with shmpool on. To send a spawned process's batch without that"
        " limit, send a clone of it."
    )
    if isinstance(error, FileNotFoundError | ProcessLookupError):
        reason = "its pool is not attached here, and the sender has exited"
    elif isinstance(error, PermissionError):
        reason = "its pool is not attached here, and /proc denies the sender's descriptors"
        remedy = "Run both processes as one user, and keep the sender alive until this has read it."
    return UndeliverableError(f"shmpool could not receive a message's tensors: {reason}. {remedy}")


class _Arguments(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, receive_values.__name__):
            raise pickle.UnpicklingError(name)
        return lambda *arguments: arguments


def _as_buffer(block: _core.Block, size: int) -> pickle.PickleBuffer:
    return pickle.PickleBuffer(memoryview(block)[:size])


class _Pickler(pickle.Pickler):
    __slots__ = ("reducer_override",)


def _make_pickler(write: Any, reduce: Any, is_in_band: Any) -> _Pickler:
    pickler = _Pickler(types.SimpleNamespace(write=write), 5, buffer_callback=is_in_band)
    pickler.reducer_override = reduce  # type: ignore[method-assign]
    return pickler


_core.describe_types(
    REGISTERED, copyreg.dispatch_table, PLUG_INS, has_programs_hooks, TOKEN, same, _make_pickler
)
