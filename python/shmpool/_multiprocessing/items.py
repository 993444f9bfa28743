"""From an item to the bytes that are written to a pipe."""

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._base import _core
from .._base.runtime import runtime
from .._codec import messages
from .._codec.destinations import ANY_LENGTH, Channel, Destination

FRAME = 4  # the bytes in which a Connection gives a message's length
_NOBODY = Destination()
_STOCK_DUMPS = ForkingPickler.dumps
_IS_STOCK = _STOCK_DUMPS.__module__ == ForkingPickler.__module__


class EncodedItem:
    """An item whose message has blocks. They are its sender's until `commit`."""

    def __init__(self, packer: _core.Packer, item: object, value_bytes: int) -> None:
        self._packer, self._item = packer, item
        self._message: messages.Message | None = None
        self.value_bytes = value_bytes  # what stock would have written to the pipe
        self.shares = packer.shared_bytes > 0

    def commit(self, padding: int = 0) -> bytes:
        """Give the blocks to the channel, and return what must now be written to its pipe."""
        message = self._message = messages.commit(self._packer)
        if self._packer.has_only_values() and not message.tickets:
            call = messages.Call(messages.receive_values, *message.handles, message.envelope)
        else:
            call = messages.Call(messages.receive, *message)
        data = pickle.dumps(call)
        if guard := getattr(self._packer.destination, "guard", None):
            data = guard.wrap(self._item, data, has_blocks=True)
        return data + bytes(padding)  # loading stops at the pickle's end

    def let_go(self) -> None:
        """End the sender's own holds, once the message is committed for good."""
        del self._packer, self._item

    def withdraw(self) -> None:
        """Undo `commit`, after a write that nobody can have read."""
        if self._message is not None:
            messages.withdraw(self._message)


def encode(
    item: object, channel: Channel | None, wait_for_room: Callable[[], bool] | None = None
) -> bytes | EncodedItem:
    encoded = messages.encode(item, channel or _NOBODY, wait_for_room)
    if not isinstance(encoded, bytes):
        encoded.let_go()
        if channel is None:
            return EncodedItem(encoded, None, 0)
        pooled, pickled = encoded.copied_bytes, encoded.pickled_bytes
        is_long = pickled >= channel.longest_pickle
        if is_long and channel.has_reader() and encoded.place_envelope(channel.pool):
            pooled, pickled = pooled + pickled, 0
        if not pickled or (whole := encoded.whole_pickle(ANY_LENGTH)) is None:
            return EncodedItem(encoded, channel.guard and item, pooled)
        encoded = whole
    guard: Any = channel and channel.guard
    return guard.wrap(item, encoded, has_blocks=False) if guard else encoded


def may_replace(pickler: Any) -> bool:
    """A program that has changed the pickler of multiprocessing keeps its own way."""
    choice = runtime.choice
    return (
        choice.on
        and choice.with_queues
        and pickler is ForkingPickler
        and pickler.dumps == _STOCK_DUMPS
        and _IS_STOCK
        and not hasattr(pickler, "reducer_override")
    )
