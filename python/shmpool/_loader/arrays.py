"""The arrays of a dataset, as its workers get them: in files that they map copy-on-write.

An array is copied at the moment when pickle would have read it, and arrives in the form that this
Python's default protocol gives. Other kinds of buffer stay in the pickle, because their owners may
count on getting ``bytes`` back.
"""

import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._descriptor import ReadableFile
from .memmaps import MappedFiles, Place

Array = np.ndarray[Any, Any]

LEAST_SHARED = 4096
LEAST_BY_FILE = 64 << 10
# A larger view of a memmap keeps its gaps, though stock closes them, so that it need not be read.
MOST_COMPACTED = 64 << 20
_MOST_MAPPINGS = 16384  # a quarter of what the kernel allows a process
_CHUNK = 4 << 20
_PICKLING = ("__reduce__", "__reduce_ex__", "__setstate__")
_PICKLED_AS_LIST = 0x02  # a flag of dtypes

# Writes the chunks, whose total size it is told first, and returns what stands for those bytes.
Store = Callable[[int, Iterator[Array]], object]


class Reducer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._files = MappedFiles()
        self._mappings = 0

    def reduce_array(self, array: Array) -> Any:
        kind, dtype = type(array), array.dtype
        if array.nbytes < LEAST_SHARED or dtype.hasobject or dtype.flags & _PICKLED_AS_LIST:
            return NotImplemented
        if any(getattr(kind, name) is not getattr(np.ndarray, name) for name in _PICKLING):
            return NotImplemented
        plain = np.ndarray.view(array, np.ndarray)
        if kind is np.ndarray and _keeps_its_form(plain):
            axes, writable = _axes_in_memory(plain), plain.flags.writeable
        else:
            axes, writable = list(range(plain.ndim))[:: -1 if plain.flags.fnc else 1], True
            dtype = dtype if dtype.isnative or dtype.names else dtype.newbyteorder("=")
        ordered = plain.transpose(axes)
        if dtype == array.dtype and (place := self._place_of(ordered)):
            span = plain.itemsize + int(np.dot(np.subtract(plain.shape, 1), plain.strides))
            data, strides = _InFile(*place, span), plain.strides
            return _rebuild, (kind, plain.shape, dtype, data, strides, writable)
        copy = self._store(plain.nbytes, _chunks(ordered, dtype))
        return _rebuild, (kind, plain.shape, dtype, copy, _dense_strides(plain, axes), writable)

    def reduce_arrow_buffer(self, buffer: Any) -> Any:
        if buffer.size < LEAST_SHARED or not getattr(buffer, "is_cpu", True):
            return NotImplemented
        rebuild = buffer.__reduce_ex__(5)[0]
        copy = self._store(buffer.size, iter([np.frombuffer(buffer, np.uint8)]))
        return _rebuild_buffer, (rebuild, copy, buffer.is_mutable)

    def _place_of(self, array: Array) -> Place | None:
        if array.nbytes < LEAST_BY_FILE or self._mappings >= _MOST_MAPPINGS:
            return None
        is_as_on_stock = array.flags.c_contiguous and array.flags.aligned
        if not (is_as_on_stock or (array.nbytes > MOST_COMPACTED and _is_forward_view(array))):
            return None
        place = self._files.locate(array)
        self._mappings += place is not None
        return place


class _InFile(NamedTuple):
    """Each array maps its file anew, so that a write to one does not show in another."""

    file: ReadableFile
    start: int
    size: int

    def __reduce__(self) -> tuple[Any, ...]:
        return map_bytes, tuple(self)


def map_bytes(file: ReadableFile, start: int, size: int) -> Array:
    mapping = _core.PrivateMapping(file.fd, start, size, writable=True)
    return np.frombuffer(memoryview(mapping), np.uint8)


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


def _dense_strides(array: Array, axes: list[int]) -> list[int]:
    strides, step = [0] * array.ndim, array.itemsize
    for axis in reversed(axes):
        strides[axis], step = step, step * array.shape[axis]
    return strides


def _is_forward_view(array: Array) -> bool:
    """Whether no stride is negative, and no two elements have a byte in common."""
    span = array.itemsize
    for stride, size in sorted(zip(array.strides, array.shape, strict=True)):
        if size > 1 and stride < span:
            return False
        span += (size - 1) * stride
    return True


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


def _rebuild(
    kind: type[Array], shape: Any, dtype: np.dtype[Any], data: Array, strides: Any, writable: bool
) -> Array:
    array = np.ndarray.__new__(kind, shape, dtype, data, 0, strides)
    if not writable:
        array.flags.writeable = False
    return array


def _rebuild_buffer(rebuild: Callable[[Array], Any], data: Array, is_mutable: bool) -> Any:
    data.flags.writeable = is_mutable
    return rebuild(data)
