"""The form of a message, which batches and all other sharing have in common.

The loops over a message's tensors are in C++: see csrc/bindings/packer.h.
"""

import pickle
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from .. import _core, _errors, _storage
from .._runtime import runtime
from . import attachments


class Message(NamedTuple):
    handles: list[bytes]  # one for each pool that it has blocks in
    envelope: bytes  # the table of views and the pickle; empty if they are in the last block
    dtypes: list[torch.dtype]
    fallback: list[Any]  # how to rebuild the storages that torch itself shares


class _Opening(threading.local):
    views: list[Any]


def pack(
    item: object,
    reduce_other: Callable[[_core.Packer, Any], Any],
    takes_tensors: bool = True,
    protocol: int | None = None,
) -> _core.Packer:
    packer = _core.Packer(view, reduce_other, takes_tensors)
    pickler = ForkingPickler(packer, protocol)
    pickler.reducer_override = packer.reduce  # type: ignore[method-assign]
    pickler.dump(item)
    return packer


def seal(packer: _core.Packer, owner: bytes | Callable[[_core.Pool], bytes] | None) -> Message:
    """From here on the message holds its blocks, until it is read or its owner is gone."""
    fallback = [_storage.reduce_as_torch_does(storage) for storage in packer.fallback]
    handles, envelope = packer.seal(owner)
    return Message(handles, envelope, packer.dtypes, fallback)


class Delivery:
    """A message that is being opened. If an exception stops that, it can be opened again."""

    def __init__(self, message: Message) -> None:
        self._message = message
        self._unpacker = _core.Unpacker()
        self._storages: list[Any] = []

    @property
    def nbytes(self) -> int:
        return self._unpacker.nbytes

    def is_of(self, message: Message) -> bool:
        return (message.handles, message.envelope) == (
            self._message.handles,
            self._message.envelope,
        )

    def open(self) -> Any:
        message, unpacker = self._message, self._unpacker
        for handle in message.handles[unpacker.handles_taken :]:
            try:
                if not unpacker.take(handle):
                    attachments.attach(handle)
                    unpacker.take(handle)
            except (_core.StaleHandle, _core.ForeignFile, OSError) as error:
                if _errors.is_from_signal_handler(error):
                    raise
                raise _undeliverable(error) from error
        for rebuild, arguments in message.fallback[len(self._storages) :]:
            self._storages.append(rebuild(*arguments))
        views, pickled = unpacker.open(message.envelope, message.dtypes, self._storages)
        opening = runtime.part(_Opening)
        outer, opening.views = getattr(opening, "views", []), views  # unpickling may open others
        try:
            return pickle.loads(pickled)
        finally:
            opening.views = outer


def view(number: int) -> Any:
    return runtime.part(_Opening).views[number]


def _undeliverable(error: Exception) -> RuntimeError:
    if isinstance(error, FileNotFoundError | ProcessLookupError):
        reason = "its pool is not attached here, and the sender has exited"
    else:
        reason = str(error)
    return RuntimeError(
        f"shmpool could not receive a message's tensors: {reason}. A message must be read once,"
        " and its sender must live until then, unless it is on a pipe or queue that was made with"
        " shmpool on. To send a spawned process's batch without that limit, send a clone of it."
    )
