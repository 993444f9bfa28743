"""How the tensors that bytes, dtype, shape and strides do not describe come down to plain ones."""

import copyreg
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.utils.hooks


def reduce_to_plain(tensor: torch.Tensor, may_copy: bool) -> Any:
    """NotImplemented leaves it to torch, which ends in raw storages."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        return NotImplemented if _has_reducer(kind) else _reduce_subclass(tensor)
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return NotImplemented
    if not tensor.is_leaf:
        return NotImplemented
    if tensor.is_quantized:
        return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    torch.utils.hooks.warn_if_has_hooks(tensor)
    plain = tensor.detach()
    if may_copy:
        plain = plain.resolve_conj().resolve_neg()
    is_conj, is_neg = plain.is_conj(), plain.is_neg()
    return _leaf, (kind, _flip(plain, is_conj, is_neg), is_conj, is_neg, tensor.requires_grad)


def _has_reducer(kind: type) -> bool:
    return kind in ForkingPickler._extra_reducers or kind in copyreg.dispatch_table  # type: ignore[attr-defined]


def _flip(tensor: torch.Tensor, conjugate: bool, negate: bool) -> torch.Tensor:
    """A view of the same bytes, with those two lazy operations switched."""
    tensor = tensor.conj() if conjugate else tensor
    return torch._neg_view(tensor) if negate else tensor


def _leaf(
    kind: type, plain: torch.Tensor, is_conj: bool, is_neg: bool, requires_grad: bool
) -> torch.Tensor:
    tensor = _flip(plain, is_conj, is_neg)
    if kind is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.detach().requires_grad_(requires_grad)


def _reduce_subclass(tensor: torch.Tensor) -> Any:
    """Let the subclass reduce itself, then swap its whole storage for the view that it needs."""
    reduced = tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if reduced[0] is not torch._tensor._rebuild_from_type_v2:
        return reduced
    rebuild, kind, args, state = reduced[1]
    if rebuild is torch._utils._rebuild_tensor_v2 or rebuild is torch._utils._rebuild_tensor_v3:
        return (reduced[0], (_same, kind, (rebuild(*args),), state), *reduced[2:])
    return reduced


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
