"""An object to a message and back, for batches, pipes and a child's arguments alike.

A message is a pickle and its views. csrc/bindings/packer.h has the three kinds of view and the
loops over them.
"""

import pickle
from typing import Any, NamedTuple

from .. import _core, _errors
from .._runtime import runtime
from . import attachments
from .destinations import Destination, OnFailure, Ticket
from .views import as_value

ONE_VIEW = pickle.PROTO + b"\5" + pickle.NEXT_BUFFER + pickle.STOP


class Message(NamedTuple):
    handles: list[bytes]  # one for each pool that it has blocks in
    envelope: bytes  # the table of views and the pickle; empty if they are in the last block
    dtypes: list[Any]
    fallback: list[Any]  # how to rebuild the storages that torch itself shares
    tickets: list[Ticket]


class UndeliverableError(RuntimeError):
    """A message's blocks are gone, or their pool is out of reach."""


def encode(item: object, destination: Destination) -> bytes | _core.Packer:
    """Returns an ordinary pickle if that is short and names no view.

    A packer holds its blocks until it is sealed. A batch's must be filled before that.
    """
    try:
        return _core.encode(item, destination, destination.rules, destination.longest_pickle)
    except _core.Shortage as shortage:
        raise runtime.no_room(shortage, _errors.SHARE, shortage.request) from None


def seal(packer: _core.Packer) -> Message:
    """From here on the message holds its blocks, until it is read or its owner is gone."""
    destination = packer.destination
    try:
        pools, handles, envelope = packer.seal(destination.owner_in)
    except _core.Shortage as shortage:
        raise runtime.no_room(shortage, _errors.SHARE, packer.size()) from None
    runtime.messages_sealed += 1
    return Message(handles, envelope, packer.dtypes, packer.fallback, destination.tickets(pools))


def withdraw(message: Message) -> None:
    """For a message that nobody can have seen."""
    for handle in message.handles:
        with _errors.ignoring(_core.StaleHandle):
            _core.Unpacker().take(handle)


class Sealed(NamedTuple):
    """A message inside an ordinary pickle, which opens it when it is loaded."""

    message: Message
    on_failure: OnFailure | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return receive, (self.on_failure, *self.message)


def receive(on_failure: OnFailure | None, *fields: Any) -> Any:
    delivery = Delivery(Message(*fields))
    try:
        return delivery.open()
    except Exception as error:
        if on_failure is None or not _errors.recurs(error, delivery.open):
            raise
        return on_failure(error)
    finally:
        delivery.unpacker.let_go()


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
            except _core.Shortage as shortage:
                raise runtime.no_room(shortage, "receive a message", 0) from None
            except (_core.StaleHandle, _core.ForeignFile, OSError) as error:
                _errors.raise_if_alarm(error)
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
