"""An item that is encoded already, on its way through the code that would pickle it."""

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from .. import _core
from .._runtime import runtime
from .._transport import codec
from .._transport.destinations import ANY_LENGTH, Channel, Destination

_NOBODY = Destination()


class Pickled:
    """An ordinary pickle, which any process can load."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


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


def wrap(item: object, channel: Channel | None) -> bytes | Parcel:
    encoded = codec.encode(item, channel or _NOBODY)
    if isinstance(encoded, bytes):
        if channel is not None and channel.is_logged:
            channel.pool.count_message(0, len(encoded))
        return encoded
    encoded.let_go()
    pooled, pickled = encoded.copied_bytes, encoded.pickled_bytes
    if channel is None:
        return Parcel(encoded, None, 0)
    is_long = pickled >= channel.longest_pickle
    if is_long and channel.has_reader() and encoded.place_envelope(channel.pool):
        pooled, pickled = pooled + pickled, 0
    if channel.is_logged:
        channel.pool.count_message(pooled + encoded.shared_bytes, pickled)
    if pickled and (whole := encoded.whole_pickle(ANY_LENGTH)) is not None:
        return whole
    return Parcel(encoded, channel.substitute and channel.substitute(item), pooled)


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
            return obj.data
        return obj.seal() if kind is Parcel or kind is Failure else stock(cls, obj, protocol)

    if stock.__module__ == ForkingPickler.__module__:
        _Patched.dumps = dumps
    return dumps
