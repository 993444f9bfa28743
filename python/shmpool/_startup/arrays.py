"""The large arrays of a dataset: which bytes are stored for one, and how a worker rebuilds it.

An array arrives in the form that this Python's default protocol gives. Other kinds of buffer stay
in the pickle, because their owners may count on getting ``bytes`` back.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._base import _core

Array = np.ndarray[Any, Any]
Data = tuple[Array, tuple[int, ...]]  # an array's bytes, and its strides in them

_LEAST_SHARED = 4096
_CHUNK = 4 << 20


class DatasetArray(NamedTuple):
    """An array, and the form in which stock delivers it."""

    array: Array  # of no subclass
    ordered: Array  # the same, with its axes from the outermost to the innermost
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    writable: bool

    def chunks(self) -> Iterator[Array]:
        return _chunks(self.ordered, self.dtype)


def describe(array: Array) -> DatasetArray | None:
    """None if the array is to stay in the pickle."""
    exact = np.ndarray.view(array, np.ndarray)
    if exact.nbytes < _LEAST_SHARED or (form := _core.array_form(array)) is None:
        return None
    ordered, dtype, strides, is_kept = form
    return DatasetArray(exact, ordered, dtype, strides, exact.flags.writeable or not is_kept)


def rebuild(
    kind: type[Array], shape: Any, dtype: Any, writable: bool, data: Data, start: int = 0
) -> Array:
    array = np.ndarray.__new__(kind, shape, dtype, data[0], start, data[1])
    if not writable:
        array.flags.writeable = False
    return array


def rebuild_buffer(make: Callable[[Array], Any], is_mutable: bool, data: Data) -> Any:
    data[0].flags.writeable = is_mutable
    return make(data[0])


def _chunks(array: Array, dtype: np.dtype[Any]) -> Iterator[Array]:
    """Its bytes in C order. Where they must be rearranged, only a little is copied at a time."""
    if (array.flags.c_contiguous and dtype == array.dtype) or array.size == 1:
        yield np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)
    elif rows := _CHUNK * len(array) // array.nbytes:
        for start in range(0, len(array), rows):
            yield from _chunks(np.ascontiguousarray(array[start : start + rows], dtype), dtype)
    else:
        for row in range(len(array)):
            yield from _chunks(array[row, ...], dtype)
