"""Storages over pool blocks, and how each kind of tensor comes down to plain ones."""

import pickle
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.utils.hooks
from torch.multiprocessing import reductions

from .. import _blocks, _core, _pool

Form = tuple[torch.dtype, Sequence[int], Sequence[int]]  # with the shape and the strides

_CPU = torch.device("cpu")


def storage_on(block: _core.Block) -> torch.UntypedStorage:
    _blocks.note(block)
    return torch.frombuffer(block, dtype=torch.uint8).untyped_storage()


def new_storage(pool: _core.Pool, size: int) -> torch.UntypedStorage:
    return storage_on(_pool.allocate(pool, size)) if size else torch.UntypedStorage(device=_CPU)


def block_of(storage: torch.UntypedStorage) -> _core.Block | None:
    """The block that has exactly this storage's bytes."""
    block = _blocks.at(storage.data_ptr()) if storage.device == _CPU else None
    return block if block is not None and len(block) == storage.nbytes() else None


def view_of(storage: torch.UntypedStorage, start: int, form: Form) -> torch.Tensor:
    """A tensor that begins at byte `start` of `storage`."""
    dtype, shape, stride = form
    tensor = torch.empty(0, dtype=dtype, device=_CPU)
    return tensor.set_(storage, start // dtype.itemsize, shape, stride)


def second_lane_kind(storage: torch.UntypedStorage) -> Literal["descriptor", "name"] | None:
    """How torch already shares this storage. A mapped ordinary file has neither."""
    if not torch._C.StorageBase.is_shared(storage):  # type: ignore[attr-defined]
        return None
    try:
        return "descriptor" if storage._get_shared_fd() >= 0 else None  # type: ignore[attr-defined]
    except RuntimeError:
        return "name"


def reduce_storage(storage: torch.UntypedStorage) -> Any:
    return reductions.reduce_storage(storage)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether bytes, dtype, shape and strides say all there is to say about it."""
    return _is_dense(tensor) and not (
        tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    )


def reduce_to_plain(tensor: torch.Tensor, has_reducer: bool) -> Any:
    """Reduce any other tensor. NotImplemented leaves it to torch, which ends in raw storages."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        return NotImplemented if has_reducer else _reduce_subclass(tensor)
    if not _is_dense(tensor) or not tensor.is_leaf:
        return NotImplemented
    if tensor.is_quantized:
        return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    torch.utils.hooks.warn_if_has_hooks(tensor)
    plain = tensor.detach().resolve_conj().resolve_neg()
    return (_leaf if kind is torch.Tensor else kind), (plain, tensor.requires_grad)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested


def _leaf(plain: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return plain.requires_grad_(requires_grad)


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
