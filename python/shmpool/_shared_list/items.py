"""Turning items into records. A record is one item's pickle, which refers to nothing outside it."""

import ctypes
import io
import pickle
from typing import Any

import torch


def to_record(item: object, which: int | str, kind: str) -> bytes:
    """`which` item it is, and the `kind` of container that it is for, are for the error."""
    record = io.BytesIO()
    try:
        _Pickler(record, pickle.HIGHEST_PROTOCOL).dump(item)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise pickle.PicklingError(
            f"shmpool could not store item {which} in a {kind}, whose items must be"
            f" picklable: {error}"
        ) from error
    return record.getvalue()


class _Pickler(pickle.Pickler):
    """Stores a tensor's own elements, where torch would store the whole storage that it views."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not _views_a_storage(value):
            return NotImplemented
        stored = value.untyped_storage().nbytes()
        if stored < value.nbytes:  # an expanded tensor, which a copy would enlarge
            return NotImplemented
        if type(value) is torch.Tensor and value.is_cpu and not (value.is_quantized or vars(value)):
            return _reduce_plain(value)
        if stored == value.nbytes:
            return NotImplemented
        compact = value.detach().clone().as_subclass(type(value))
        vars(compact).update(vars(value))
        return compact.requires_grad_(value.requires_grad).__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _views_a_storage(tensor: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    # Meta tensors and wrappers have a size but no bytes. An empty view has no address either.
    return tensor.data_ptr() != 0 or tensor.numel() == 0


def _reduce_plain(tensor: torch.Tensor) -> tuple[Any, ...]:
    # Torch's own pickle of a tensor is a whole torch.save, which is many times slower to read.
    dense = tensor.detach().resolve_conj().resolve_neg()
    if not dense.is_contiguous():
        dense = dense.clone()  # closes gaps, and keeps an order such as channels_last
    data = bytes((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
    form = (dense.dtype, tuple(dense.shape), dense.stride(), tensor.requires_grad)
    return load_tensor, (data, *form)


def load_tensor(
    data: bytes,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
) -> torch.Tensor:
    """Saved lists refer to this function by name."""
    tensor = torch.empty_strided(
        shape, strides, dtype=dtype, device="cpu", requires_grad=requires_grad
    )
    # Not Tensor.copy_, whose OpenMP threads hang in a forked child.
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor
