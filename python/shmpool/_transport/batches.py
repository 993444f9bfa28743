"""A worker's batch as a message. Its private tensors and large arrays are sent by value."""

import weakref
from typing import Any, Literal

import numpy as np
import torch

from .. import _core, _storage
from .._runtime import runtime
from . import codec, sharing, tensors

_WORTH_A_BLOCK = 16 << 10
_WORTH_KEEPING_IN_PLACE = 256 << 10
# Each costs a fork some system calls. A loop has few at a time; one that collects them gets copies.
_MOST_IN_PLACE = 16


class _ArraysInPlace(list[weakref.ref[_core.Block]]):
    """No weak callbacks, since a Ctrl-C that is raised inside one is lost."""


def pack(item: object) -> _core.Packer:
    """The packer keeps no tensor, so it can tell later which blocks the worker has let go of."""
    packer = codec.pack(item, _reduce_other)
    packer.plan_copies(sharing.pool_for_moves, lambda storage: bool(_storage.torchs_kind(storage)))
    return packer


def _reduce_other(packer: _core.Packer, item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return tensors.reduce_to_plain(item, may_copy=True)
    if (
        item.nbytes < _WORTH_A_BLOCK
        or item.dtype.kind not in "biufcmMSU"
        or not item.dtype.isnative
    ):
        return NotImplemented
    order = "F" if np.isfortran(item) else "C"
    number = packer.add_array(item.T if order == "F" else item)
    return _load_array, (number, item.shape, item.dtype, order)


def _load_array(
    number: int, shape: tuple[int, ...], dtype: np.dtype[Any], order: Literal["C", "F"]
) -> np.ndarray[Any, Any]:
    """Arrays are values in stock torch, so no write to one may cross a later fork."""
    block = codec.view(number)
    array: np.ndarray[Any, Any] = np.ndarray(shape, dtype, block, order=order)
    in_place = runtime.part(_ArraysInPlace)
    in_place[:] = [reference for reference in in_place if reference() is not None]
    if array.nbytes < _WORTH_KEEPING_IN_PLACE or len(in_place) >= _MOST_IN_PLACE:
        return array.copy(order)
    block.make_private()
    in_place.append(weakref.ref(block))
    return array
