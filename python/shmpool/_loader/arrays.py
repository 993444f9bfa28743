"""The large arrays of a dataset: which bytes are stored for one, and how a worker rebuilds it.

An array arrives in the form that this Python's default protocol gives. Other kinds of buffer stay
in the pickle, because their owners may count on getting ``bytes`` back.
"""

import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]
Data = tuple[Array, tuple[int, ...]]  # an array's bytes, and its strides in them

_LEAST_SHARED = 4096
_CHUNK = 4 << 20
_PICKLING = ("__reduce__", "__reduce_ex__", "__setstate__")
_PICKLED_AS_LIST = 0x02  # a flag of dtypes


class Layout(NamedTuple):
    """An array, and the form in which stock delivers it."""

    array: Array  # of no subclass
    axes: list[int]  # from the outermost to the innermost
    dtype: np.dtype[Any]
    writable: bool

    def chunks(self) -> Iterator[Array]:
        return _chunks(self.array.transpose(self.axes), self.dtype)

    def dense_strides(self) -> tuple[int, ...]:
        strides, step = [0] * self.array.ndim, self.array.itemsize
        for axis in reversed(self.axes):
            strides[axis], step = step, step * self.array.shape[axis]
        return tuple(strides)


def pickles_as_array(kind: type) -> bool:
    """False for a subclass that pickles itself in its own way, such as a masked array."""
    return all(getattr(kind, name) is getattr(np.ndarray, name) for name in _PICKLING)


def layout_of(array: Array) -> Layout | None:
    """None if the array is to stay in the pickle."""
    plain = np.ndarray.view(array, np.ndarray)
    dtype = plain.dtype
    if plain.nbytes < _LEAST_SHARED or dtype.hasobject or dtype.flags & _PICKLED_AS_LIST:
        return None
    if type(array) is np.ndarray and _keeps_its_form(plain):
        return Layout(plain, _axes_in_memory(plain), dtype, plain.flags.writeable)
    axes = list(range(plain.ndim))[:: -1 if plain.flags.fnc else 1]
    is_native = dtype.isnative or dtype.names
    return Layout(plain, axes, dtype if is_native else dtype.newbyteorder("="), True)


def rebuild(
    kind: type[Array], shape: Any, dtype: np.dtype[Any], writable: bool, data: Data
) -> Array:
    array = np.ndarray.__new__(kind, shape, dtype, data[0], 0, data[1])
    if not writable:
        array.flags.writeable = False
    return array


def rebuild_buffer(make: Callable[[Array], Any], is_mutable: bool, data: Data) -> Any:
    data[0].flags.writeable = is_mutable
    return make(data[0])


def _keeps_its_form(array: Array) -> bool:
    """Whether stock sends its memory as it is, and so keeps its byte order and its flags."""
    if pickle.DEFAULT_PROTOCOL < 5 or not array.transpose(_axes_in_memory(array)).flags.contiguous:
        return False
    # NumPy has no buffers of some dtypes, and its older releases none of transposed arrays.
    sample = np.empty([min(size, 2) for size in array.shape], array.dtype)
    if not array.flags.forc:
        sample = np.empty((2, 2, 2), array.dtype).transpose(1, 0, 2)
    return isinstance(sample.__reduce_ex__(5)[1][0], pickle.PickleBuffer)


def _axes_in_memory(array: Array) -> list[int]:
    """From the outermost to the innermost."""
    axes = list(range(array.ndim))
    if array.flags.forc:
        return axes[::-1] if array.flags.fnc else axes
    return sorted(axes, key=lambda axis: -array.strides[axis])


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
