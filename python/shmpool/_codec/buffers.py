"""What the codec's plug-ins have in common, and how a received value becomes the receiver's own.

A view is a tensor, a storage or a large value that travels beside the pickle. A value is a buffer,
such as an array's, of which no later write on one side may show on the other.
"""

import os
import pickle
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

from .._base import _core

T = TypeVar("T")

REGISTERED: dict[type, Callable[[Any], Any]] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
# Each reduces the objects of its class and of that one's subclasses, or is NotImplemented.
PLUG_INS: dict[type, Callable[[_core.Packer, Any], Any]] = {}
# A plug-in adds a view to the packer, and then pickles this before anything else. It is loaded as
# that view.
TOKEN = pickle.PickleBuffer(bytearray())

_WORTH_KEEPING_IN_PLACE = 256 << 10
# Each costs a fork some system calls. A loop has few at a time; one that collects them gets copies.
_MOST_IN_PLACE = 16


# They have no callbacks, since a Ctrl-C that is raised inside one is lost.
_in_place: list[weakref.ref[_core.Block]] = []
os.register_at_fork(after_in_child=_in_place.clear)


def same(view: T) -> T:
    return view


def as_value(block: _core.Block, size: int) -> memoryview | bytearray:
    value = memoryview(block)[:size]
    if size >= _WORTH_KEEPING_IN_PLACE:
        _in_place[:] = [reference for reference in _in_place if reference() is not None]
        if len(_in_place) < _MOST_IN_PLACE and block.make_private():
            _in_place.append(weakref.ref(block))
            return value
    return bytearray(value)
