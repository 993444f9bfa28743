"""An item that is encoded already, on its way through the code that would pickle it."""

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from .. import _core
from .._runtime import runtime
from .._transport import codec
from .._transport.destinations import Channel, Destination

_ANY_LENGTH = 1 << 63


class Pickled(bytes):
    """An ordinary pickle, which any process can load."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (bytes(self),)


class Parcel:
    """A message with blocks. They are its sender's until it is sealed, just before the write."""

    def __init__(self, packer: _core.Packer, on_failure: Any, size: int) -> None:
        self._packer, self._on_failure = packer, on_failure
        self._message: codec.Message | None = None
        self.size = size  # of its values, which stock would have written to the pipe
        self.padding = 0
        self.before_sealing: Callable[[], object] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.seal(),)

    def seal(self) -> bytes:
        self.before_sealing()
        self._message = codec.seal(self._packer)
        # Loading stops at the pickle's end.
        return pickle.dumps(codec.Sealed(self._message, self._on_failure)) + bytes(self.padding)

    def unseal(self) -> None:
        """After a write that nobody can have read."""
        if self._message is not None:
            codec.withdraw(self._message)


class Failure:
    """Takes the place of an item that could not be encoded, in a queue's buffer."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._reports = [report]

    def seal(self) -> NoReturn:
        self._reports.pop()()
        raise IndexError  # for which a feeder writes nothing, and looks at its buffer again

    __reduce__ = seal


def wrap(item: object, channel: Channel | None) -> Pickled | Parcel:
    destination = channel or Destination()
    packer = codec.encode(item, destination)
    data = packer.whole_pickle(destination.least_value)
    pooled = 0
    if data is None:
        packer.let_go()
        pooled = packer.copied_bytes
        is_large = packer.pickled_bytes >= destination.least_value
        if channel and is_large and channel.has_reader() and packer.place_envelope(channel.pool):
            pooled += packer.pickled_bytes
        else:
            data = packer.whole_pickle(_ANY_LENGTH)
    if channel and channel.is_logged:
        channel.pool.count_message(pooled + packer.shared_bytes, packer.pickled_bytes)
    if data is not None:
        return Pickled(data)
    return Parcel(packer, channel and channel.substitute and channel.substitute(item), pooled)


def may_replace(pickler: Any) -> bool:
    """A program that has changed the pickler of multiprocessing keeps its own way."""
    return (
        runtime.choice.queues
        and pickler is ForkingPickler
        and getattr(pickler.dumps, "__func__", None) is _Patched.dumps
        and not hasattr(pickler, "reducer_override")
    )


class _Patched:
    dumps: Callable[..., Any] | None = None


def unwrapping(stock: Callable[..., Any]) -> Callable[..., Any]:
    def dumps(cls: Any, obj: Any, protocol: int | None = None) -> Any:
        kind = type(obj)
        if kind is Pickled:
            return obj
        return obj.seal() if kind is Parcel or kind is Failure else stock(cls, obj, protocol)

    if stock.__module__ == ForkingPickler.__module__:
        _Patched.dumps = dumps
    return dumps
