"""An object to a message and back, for batches, pipes and a child's arguments alike.

A message is a pickle and its views. csrc/bindings/packer.h has the three kinds of view and the
loops over them. Tensors and arrays are plug-ins, which are imported when their types are first met.
"""

import copyreg
import functools
import importlib
import pickle
from typing import Any, NamedTuple

from .. import _core, _errors
from .._runtime import runtime
from . import attachments
from .destinations import Destination, OnFailure, Ticket
from .views import REGISTERED, TOKEN, as_value, is_users_code, package_of, same

ONE_VIEW = pickle.PROTO + b"\5" + pickle.NEXT_BUFFER + pickle.STOP

_PLUG_INS = {"torch": ".._torch.tensors", "numpy": ".arrays"}  # by the package of a base class
# What pickling an object, or dropping it, may call.
_HOOKS = (
    *("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__"),
    *("__getattribute__", "__getattr__", "__iter__", "items", "__del__"),
)


class Message(NamedTuple):
    handles: list[bytes]  # one for each pool that it has blocks in
    envelope: bytes  # the table of views and the pickle; empty if they are in the last block
    dtypes: list[Any]
    fallback: list[Any]  # how to rebuild the storages that torch itself shares
    tickets: list[Ticket]


class UndeliverableError(RuntimeError):
    """A message's blocks are gone, or their pool is out of reach."""


class _Pickler(pickle.Pickler):
    __slots__ = ("reducer_override",)


@functools.lru_cache(4096)
def _way_of(kind: type) -> tuple[Any, bool]:
    """A type's plug-in, and whether pickling or dropping one of its objects runs user code."""
    if kind is _core.Block:
        return _reduce_block, False
    hooks = [vars(base)[name] for base in kind.__mro__ for name in _HOOKS if name in vars(base)]
    is_users = any(map(is_users_code, hooks))
    for package in _PLUG_INS.keys() & map(package_of, kind.__mro__):
        if plug_in := importlib.import_module(_PLUG_INS[package], __package__).plug_in_for(kind):
            return plug_in, is_users
    return None, is_users


def _reduce_block(packer: _core.Packer, block: _core.Block) -> Any:
    packer.add_block(block)
    return same, (TOKEN,)


FOR_SHARING, FOR_BATCHES = (
    _core.Rules(_way_of, REGISTERED, copyreg.dispatch_table, TOKEN, same, for_batch)
    for for_batch in (False, True)
)


def encode(item: object, destination: Destination) -> _core.Packer:
    """The packer holds the blocks until it is sealed. A batch's must be filled before that."""
    is_batch = destination.is_loader
    packer = _core.Packer(destination, FOR_BATCHES if is_batch else FOR_SHARING)
    pickler = _Pickler(packer, 5, buffer_callback=packer.is_in_band)
    pickler.reducer_override = packer.reduce  # type: ignore[method-assign]
    try:
        pickler.dump(item)
        if is_batch and packer.met_user_code:  # while the pickler keeps what the reducers made
            packer.before_user_code()
    except _core.Shortage as shortage:
        raise runtime.no_room(shortage, _errors.SHARE, shortage.request) from None
    return packer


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
