"""Turning items into records. A record is one item's pickle, which refers to nothing outside it."""

import base64
import copyreg
import ctypes
import io
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

Reducer = Callable[[Any], Any]

_PROTOCOL = pickle.HIGHEST_PROTOCOL
_PACKED_AT_ONCE = 1 << 20
_own_reducer = operator.methodcaller("__reduce_ex__", _PROTOCOL)
# Unlike ctypes.string_at, it takes over 2 GiB.
_bytes_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class Reducers(dict[type, Reducer]):
    """A pickler's table, which is asked about each class only once."""

    def __missing__(self, kind: type) -> Reducer:
        if issubclass(kind, type):
            return copyreg.dispatch_table[kind]  # or a KeyError, and the class is pickled by name
        return self.setdefault(kind, self.choose(kind))

    def choose(self, kind: type) -> Reducer:
        own = _reduce_tensor if issubclass(kind, torch.Tensor) else _own_reducer
        return copyreg.dispatch_table.get(kind, _reduce_array if kind is np.ndarray else own)


def recorder(reducers: Reducers) -> Callable[[object], bytes]:
    """A function from an item to its record. It must not be used again after it has raised."""
    pieces = io.BytesIO()
    pickler = pickle.Pickler(pieces, _PROTOCOL)
    pickler.dispatch_table = reducers

    def to_record(item: object) -> bytes:
        pickler.dump(item)
        record = pieces.getvalue()
        pieces.__init__()  # type: ignore[misc]
        pickler.memo = {}  # clear_memo would keep its size, and every later call pay for that
        return record

    return to_record


def checked(
    to_record: Callable[[object], bytes], item: object, which: int | str, kind: str
) -> bytes:
    """`which` item it is, and the `kind` of container that it is for, are for the error."""
    try:
        return to_record(item)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise pickle.PicklingError(
            f"shmpool could not store item {which} in a {kind}, whose items must be"
            f" picklable: {error}"
        ) from error


def pack(records: Iterable[bytes]) -> Iterator[str]:
    """For saving. ``torch.save`` uses protocol 2, which keeps several copies of any ``bytes``."""
    gathered, size = [], 0
    for record in records:
        gathered.append(record)
        if (size := size + len(record) + 64) >= _PACKED_AT_ONCE:
            yield base64.b64encode(pickle.dumps(gathered, 4)).decode()
            gathered, size = [], 0
    yield base64.b64encode(pickle.dumps(gathered, 4)).decode()


def unpack(texts: Iterable[str]) -> Iterator[bytes]:
    for text in texts:
        yield from pickle.loads(base64.b64decode(text))


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    """NumPy's own pickle spends 150 bytes on the dtype, and more time than on a small array."""
    dtype, flags = array.dtype, array.flags
    if dtype.isbuiltin == 1 and dtype.kind in "biufc" and flags.c_contiguous and flags.writeable:
        return np.ndarray, (array.shape, dtype.char, pickle.PickleBuffer(array.data))
    return _own_reducer(array)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Stores a tensor's own elements, where torch would store the whole storage that it views."""
    is_ordinary = type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.is_quantized
    is_lazy = not is_ordinary and torch.nn.parameter.is_lazy(tensor)
    if is_lazy or tensor.layout is not torch.strided or tensor.is_nested:
        return _own_reducer(tensor)
    size, stored = tensor.nbytes, tensor.untyped_storage().nbytes()
    # A copy would enlarge an expanded tensor. Meta tensors and wrappers have a size but no bytes.
    if stored < size or (size and not tensor.data_ptr()):
        return _own_reducer(tensor)
    if is_ordinary and not vars(tensor):
        return _reduce_ordinary(tensor)
    if stored == size:
        return _own_reducer(tensor)
    compact = tensor.detach().clone().as_subclass(type(tensor))
    vars(compact).update(vars(tensor))
    return _own_reducer(compact.requires_grad_(tensor.requires_grad))


def _reduce_ordinary(tensor: torch.Tensor) -> tuple[Any, ...]:
    # Torch's own pickle of a tensor is a whole torch.save, which is many times slower to read.
    dense = tensor
    if tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        dense = tensor.detach().clone()  # closes gaps, and keeps an order such as channels_last
    form = (_DTYPE_NAMES[dense.dtype], (*dense.shape,), dense.stride(), tensor.requires_grad)
    return load_tensor, (_bytes_at(dense.data_ptr(), dense.nbytes), *form)


_DTYPES = {name: each for name, each in vars(torch).items() if type(each) is torch.dtype}
_DTYPE_NAMES = {each: str(each).removeprefix("torch.") for each in _DTYPES.values()}
_CPU = torch.device("cpu")


def load_tensor(
    data: bytes,
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
) -> torch.Tensor:
    """Saved lists refer to this function by name. The dtype is a dtype or its name."""
    tensor = torch.empty_strided(
        shape, strides, dtype=_DTYPES.get(dtype, dtype), device=_CPU, requires_grad=requires_grad
    )
    # Not Tensor.copy_, whose OpenMP threads hang in a forked child.
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor
