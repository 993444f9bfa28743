"""Each direction of a Pipe is a channel, which the reading end holds as a storage holds a block.

So a fork copies the hold, pickling the end sends it, and closing the end releases it. Unread
messages then outlive their sender, and come back when nobody is left who could read them.
"""

import pickle
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import _shmpool_boot
from _shmpool_boot import ENDS

from .. import _core, _errors
from .._runtime import runtime
from .._transport import attachments, sharing
from .._transport.sharing import Channel


class Ends(NamedTuple):
    reading: _core.Block | None = None
    writing: Channel | None = None


def channel_of(connection: object) -> Channel | None:
    return ends_of(connection).writing


def ends_of(connection: object) -> Ends:
    """A connection without channels still works. Its messages then belong to their sender."""
    ends = getattr(connection, ENDS, _NO_ENDS)
    if isinstance(ends, bytes):  # as it was pickled
        pickled, ends = ends, _NO_ENDS
        with _errors.ignoring(RuntimeError, OSError):
            reading, address, owner = pickle.loads(pickled)
            ends = Ends(reading, address and Channel(attachments.attach(address), owner))
        setattr(connection, ENDS, ends)
    return ends


def with_channels(stock: Callable[..., Any]) -> Callable[..., Any]:
    def pipe(duplex: bool = True) -> Any:
        first, second = stock(duplex)
        if runtime.choice.on and (pool := runtime.open_sharing_pool()) is not None:
            with _errors.ignoring(RuntimeError, OSError):
                forth = _open_channel(pool)
                back = _open_channel(pool) if duplex else _NO_ENDS
                setattr(first, ENDS, Ends(forth.reading, back.writing))
                setattr(second, ENDS, Ends(back.reading, forth.writing))
        return first, second

    return pipe


def sending(stock: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, obj: sharing.toward(stock, self, obj, channel=channel_of(self))


def closing(stock: Callable[..., Any]) -> Callable[..., Any]:
    def close(self: Any) -> None:
        stock(self)
        vars(self).pop(ENDS, None)

    return close


def connection_reducer(stock: Callable[..., Any]) -> Callable[..., Any]:
    def reduce_connection(connection: Connection) -> Any:
        reduced = stock(connection)
        reading, writing = ends = ends_of(connection)
        if ends == _NO_ENDS:
            return reduced
        fields = reading, writing and writing.pool.address(), writing and writing.owner
        # As bytes, which a child that has not imported torch can keep without doing so.
        return _shmpool_boot.rebuild_connection, (*reduced, sharing.dumps(fields))

    return reduce_connection


def _open_channel(pool: _core.Pool) -> Ends:
    block = pool.open_channel()
    return Ends(block, Channel(pool, pool.owner_of(block)))


_NO_ENDS = Ends()
