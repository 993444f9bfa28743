"""The codec's plug-ins for tensors and storages, and the same for picklers other than the codec's.

Tensors that bytes, dtype, shape and strides do not describe come down to ordinary ones.
"""

import copyreg
import pickle
from typing import Any

import torch
import torch.utils.hooks
from torch.multiprocessing import reductions

from .._base import _core
from .._base.errors import OutOfSharedMemoryError
from .._base.patching import Function, patch, within
from .._base.runtime import runtime
from .._codec import attachments, messages
from .._codec.buffers import PLUG_INS, REGISTERED, TOKEN, same
from . import storages

_REDUCTIONS = "torch.multiprocessing.reductions:"


@patch(
    "tensors",
    _REDUCTIONS + "reduce_storage",
    "torch:UntypedStorage._shared_incref",
    *within(_REDUCTIONS, "shared_cache rebuild_storage_filename"),
    only="_share_filename_cpu_ _shared_incref _share_fd_cpu_",
)
def patch_reduce_storage(item: torch.UntypedStorage) -> Any:
    """Sends a storage as a handle, for a pickler other than shmpool's own."""
    may_move = runtime.moves_storages() and item.device.type == "cpu"
    if type(item) is torch.UntypedStorage and (may_move or _core.block_of(item)):
        destination = attachments.of_this_thread()
        packer = _core.Packer(destination, destination.rules)
        packer.add_storage(item)
        packer.write(messages.ONE_VIEW)
        return messages.receive, tuple(messages.commit(packer))
    return storages.reduce_as_torch_does(item)


@patch(
    "tensors",
    _REDUCTIONS + "reduce_tensor",
    "multiprocessing.reduction:ForkingPickler._extra_reducers",
    *within("torch:", "_neg_view _tensor._rebuild_from_type_v2"),
    *within("torch._utils:", "_rebuild_tensor_v2 _rebuild_tensor_v3"),
)
def patch_reduce_tensor(tensor: torch.Tensor, *, original: Function) -> Any:
    """Keeps the values of a conjugate view."""
    if runtime.choice.on and (tensor.is_conj() or tensor.is_neg()):
        reduced = _reduce_to_ordinary(tensor, may_copy=False)
        if reduced is not NotImplemented:
            return reduced
    return original(tensor)


def _reduce_storage(packer: _core.Packer, item: torch.UntypedStorage) -> Any:
    if type(item) is not torch.UntypedStorage or item.device.type != "cpu":
        return NotImplemented
    if not (packer.destination.rules.for_batch or _has_torchs_reducers()):
        return NotImplemented
    packer.add_storage(item)
    return same, (TOKEN,)


def _reduce_tensor(packer: _core.Packer, tensor: torch.Tensor) -> Any:
    is_batch = packer.destination.rules.for_batch
    if not (is_batch or _has_torchs_reducers()):
        return NotImplemented
    if type(tensor) is torch.Tensor and packer.add_tensor(tensor):
        return same, (TOKEN,)
    return _reduce_to_ordinary(tensor, may_copy=is_batch)


def _has_torchs_reducers() -> bool:
    """A program that has changed or removed them keeps its own way."""
    return (
        REGISTERED.get(torch.Tensor) is reductions.reduce_tensor
        and REGISTERED.get(torch.UntypedStorage) is reductions.reduce_storage
        and torch.TypedStorage in REGISTERED
    )


def _reduce_to_ordinary(tensor: torch.Tensor, may_copy: bool) -> Any:
    """NotImplemented leaves it to torch, which ends in raw storages."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        has_reducer = kind in REGISTERED or kind in copyreg.dispatch_table
        return NotImplemented if has_reducer else _reduce_subclass(tensor)
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return NotImplemented
    if not tensor.is_leaf:
        return NotImplemented
    if tensor.is_quantized:
        return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    torch.utils.hooks.warn_if_has_hooks(tensor)
    ordinary = tensor.detach()
    if may_copy:
        ordinary = ordinary.resolve_conj().resolve_neg()
    is_conj, is_neg = ordinary.is_conj(), ordinary.is_neg()
    return _leaf, (kind, _flip(ordinary, is_conj, is_neg), is_conj, is_neg, tensor.requires_grad)


def _flip(tensor: torch.Tensor, conjugate: bool, negate: bool) -> torch.Tensor:
    """A view of the same bytes, with those two lazy operations switched."""
    tensor = tensor.conj() if conjugate else tensor
    return torch._neg_view(tensor) if negate else tensor


def _leaf(
    kind: type, ordinary: torch.Tensor, is_conj: bool, is_neg: bool, requires_grad: bool
) -> torch.Tensor:
    tensor = _flip(ordinary, is_conj, is_neg)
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
        return (reduced[0], (same, kind, (rebuild(*args),), state), *reduced[2:])
    return reduced


PLUG_INS.update({torch.Tensor: _reduce_tensor, torch.UntypedStorage: _reduce_storage})
_core.describe_torch(
    torch, storages.reduce_as_torch_does, storages.torchs_kind, OutOfSharedMemoryError
)
