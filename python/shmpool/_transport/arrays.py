"""Large numpy arrays. They are values in stock torch, so no write may cross a later fork."""

import mmap
import weakref
from typing import Any, Literal

import numpy as np

from .. import _core, _pool

Form = tuple[tuple[int, ...], np.dtype[Any], Literal["C", "F"]]

_WORTH_A_BLOCK = 16 << 10
_WORTH_KEEPING_IN_PLACE = 256 << 10
# Each costs a fork some system calls. A loop has few at a time; one that collects them gets copies.
_MOST_IN_PLACE = 16

_in_place: list[weakref.ref[_core.Block]] = []


def is_large_and_plain(array: np.ndarray[Any, Any]) -> bool:
    dtype = array.dtype
    return array.nbytes >= _WORTH_A_BLOCK and dtype.kind in "biufcmMSU" and dtype.isnative


def store(pool: _core.Pool, array: np.ndarray[Any, Any]) -> tuple[_core.Block, Form]:
    # Only whole pages can be made private, so the array shares none with another block.
    block = _pool.allocate(pool, array.nbytes + 2 * mmap.PAGESIZE)
    form: Form = array.shape, array.dtype, "F" if np.isfortran(array) else "C"
    _array_on(block, form)[...] = array
    return block, form


def load(block: _core.Block, form: Form) -> np.ndarray[Any, Any]:
    array = _array_on(block, form)
    if array.nbytes >= _WORTH_KEEPING_IN_PLACE:
        _in_place[:] = [reference for reference in _in_place if reference() is not None]
        if len(_in_place) < _MOST_IN_PLACE:
            block.make_private()
            _in_place.append(weakref.ref(block))
            return array
    return array.copy(form[2])


def _array_on(block: Any, form: Form) -> np.ndarray[Any, Any]:
    shape, dtype, order = form
    return np.ndarray(shape, dtype, block, -block.address % mmap.PAGESIZE, order=order)
