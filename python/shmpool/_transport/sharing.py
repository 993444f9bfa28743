"""Messages other than batches. As on stock torch, sender and receiver then share the bytes."""

import pickle
import threading
from collections.abc import Callable
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch.multiprocessing import reductions

from .. import _core, _errors, _storage
from .._compat import MOVES_IN_PLACE
from .._runtime import runtime
from . import codec, tensors
from .attachments import Launch

OnFailure = Callable[[Exception], object]


class Channel(NamedTuple):
    """A pipe, as its writers know it. It owns the messages that they write."""

    pool: _core.Pool
    owner: bytes


class Destination(threading.local):
    """Where what this thread is pickling will go. With neither, it belongs to this process."""

    channel: Channel | None = None
    launch: Launch | None = None
    on_failure: OnFailure | None = None  # what the receiver gets if it cannot open the message


class Pickled:
    """A message that is on its way through code which would pickle it."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (bytes(self.data),)


def toward(action: Callable[..., Any], *arguments: Any, **fields: Any) -> Any:
    """Call `action` with those fields of this thread's Destination set."""
    destination = runtime.part(Destination)
    outer = {name: getattr(destination, name) for name in fields}
    try:
        vars(destination).update(fields)
        return action(*arguments)
    finally:
        vars(destination).update(outer)


def dumps(item: object, protocol: int | None = None) -> bytes:
    """An item without tensors gives an ordinary pickle, which any process can load."""
    packer = codec.pack(item, _reduce_other, MOVES_IN_PLACE, protocol)
    if not packer.has_views():
        return packer.pickle()
    return pickle.dumps(_Sealed(_seal(packer, runtime.part(Destination).on_failure)), protocol)


def pickler_dumps(stock: Callable[..., Any]) -> Callable[..., Any]:
    is_pythons = stock.__module__ == ForkingPickler.__module__

    def dumps_message(cls: Any, obj: object, protocol: int | None = None) -> Any:
        if type(obj) is Pickled:
            return memoryview(obj.data)
        # A program that has changed the pickler, or its reducers for tensors, keeps its way.
        reducers = cls._extra_reducers
        if (
            is_pythons
            and cls is ForkingPickler
            and _storage.is_selected()
            and reducers.get(torch.Tensor) is reductions.reduce_tensor
            and reducers.get(torch.UntypedStorage) is reductions.reduce_storage
            and torch.TypedStorage in reducers
            and not hasattr(cls, "reducer_override")
        ):
            return memoryview(dumps(obj, protocol))
        return stock(cls, obj, protocol)

    return dumps_message


def storage_reducer(_stock: Callable[..., Any]) -> Callable[..., Any]:
    def reduce_storage(storage: torch.UntypedStorage) -> Any:
        """For picklers that are driven directly, such as that of a spawned child's arguments."""
        may_move = MOVES_IN_PLACE and _storage.is_selected() and storage.device.type == "cpu"
        if type(storage) is torch.UntypedStorage and (may_move or _core.block_of(storage)):
            return _seal(codec.pack(storage, _reduce_other), None)
        return _storage.reduce_as_torch_does(storage)

    return reduce_storage


class _Sealed:
    def __init__(self, reduced: tuple[Any, ...]) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _seal(packer: _core.Packer, on_failure: OnFailure | None) -> tuple[Any, ...]:
    destination = runtime.part(Destination)
    channel = destination.channel
    launch = destination.launch if context.get_spawning_popen() is not None else None
    try:
        packer.plan_moves(lambda: pool_for_moves(channel))
        message = codec.seal(packer, launch.owner_in if launch else channel and channel.owner)
    except _core.Shortage as shortage:
        raise runtime.no_room(shortage, _storage.SHARE, shortage.request) from None
    return _receive, (launch and launch.take_admissions(), on_failure, *message)


def pool_for_moves(channel: Channel | None = None) -> _core.Pool | None:
    """The channel's pool, which its readers are sure to have, or else this process's own."""
    if not (MOVES_IN_PLACE and _storage.is_selected()):
        return None
    return channel.pool if channel is not None else runtime.open_sharing_pool()


def _reduce_other(_packer: _core.Packer, item: Any) -> Any:
    if not isinstance(item, torch.Tensor):
        return NotImplemented
    is_torchs = type(item) in (torch.Tensor, torch.nn.Parameter)
    if not MOVES_IN_PLACE and is_torchs and not (item.is_conj() or item.is_neg()):
        return NotImplemented  # the registered reducer moves it, if that is safe
    return tensors.reduce_to_plain(item, may_copy=False)


def _receive(_admissions: object, on_failure: OnFailure | None, *fields: Any) -> Any:
    try:
        return codec.Delivery(codec.Message(*fields)).open()
    except Exception as error:
        if on_failure is None or _errors.is_from_signal_handler(error):
            raise
        return on_failure(error)
