"""The codec's plug-in for NumPy's arrays.

The codec pickles with protocol 5, but an array must arrive as this Python's default protocol would
deliver it. Protocol 4 makes an array writable and gives it the machine's byte order, and 5 does
neither.
"""

import copyreg
from collections.abc import Callable
from pickle import DEFAULT_PROTOCOL
from typing import Any, Literal

import numpy as np

from .. import _core
from .views import REGISTERED, TOKEN

Array = np.ndarray[Any, Any]


def plug_in_for(kind: type) -> Callable[[_core.Packer, Any], Any] | None:
    """None for a subclass that pickles itself in its own way, such as a masked array."""
    steps = "__reduce_ex__", "__reduce__", "__setstate__"
    is_plain = all(getattr(kind, step, None) is getattr(np.ndarray, step) for step in steps)
    return _reduce if is_plain else None


def _reduce(packer: _core.Packer, array: Array) -> Any:
    """For a large array. A small one reduces itself."""
    kind, plain = type(array), np.asarray(array)
    if kind in REGISTERED or kind in copyreg.dispatch_table:
        return NotImplemented
    if _is_only_bytes(plain.dtype) and not (kind is np.ndarray and _offers_its_buffer(plain)):
        order = "F" if plain.flags.fnc else "C"
        if packer.destination.takes(packer, plain.T if order == "F" else plain):
            return _load, (TOKEN, kind, plain.shape, plain.dtype, order)
    return array.__reduce_ex__(DEFAULT_PROTOCOL)


def _is_only_bytes(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcmMSUV" and dtype.isnative and not dtype.hasobject


def _offers_its_buffer(array: Array) -> bool:
    """Then NumPy's own reducer keeps its flags and its order of axes, and copies nothing."""
    if DEFAULT_PROTOCOL < 5 or array.dtype.kind in "mM":
        return False
    axes = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
    return array.transpose(axes).flags.c_contiguous


def _load(
    value: Any, kind: type[Array], shape: Any, dtype: np.dtype[Any], order: Literal["C", "F"]
) -> Array:
    return np.ndarray.__new__(kind, shape, dtype, value, order=order)
