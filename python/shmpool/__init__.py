"""A reserved, reused shared-memory pool for the tensors that PyTorch sends between processes.

Opt in with ``SHMPOOL=1``, ``torch.multiprocessing.set_sharing_strategy("shmpool")`` or `enable`.
"""

import os
from typing import Any

import torch

from . import _config, _storage, _strategy
from ._errors import OutOfSharedMemoryError
from ._pool import Stats, stats, trim
from ._runtime import runtime as _process
from ._shared_list.sequence import SharedList

__all__ = [
    "OutOfSharedMemoryError",
    "SharedList",
    "Stats",
    "disable",
    "empty",
    "enable",
    "stats",
    "trim",
]


def enable(
    size: float | str | None = None,
    max_size: float | str | None = None,
    directory: str | os.PathLike[str] | None = None,
) -> None:
    """Use the pool for loaders started and tensors shared from now on, and reserve it.

    The three settings are about the memory for loader batches.

    Args:
        size: Reserved now and kept: bytes, or text such as ``"2GiB"``. Defaults to
            ``SHMPOOL_SIZE``, then to 64 MiB.
        max_size: The pool never grows past this. Defaults to ``SHMPOOL_MAX_SIZE``, then to what
            the memory limit allows.
        directory: Back the pool by an unlinked file there. Defaults to ``SHMPOOL_DIR``, then to
            a memfd.

    A second call changes the live pool's sizes. A call that raises changes nothing.

    Raises:
        ValueError: A setting is malformed.
        OutOfSharedMemoryError: ``size`` does not fit.
        RuntimeError: This release of torch lacks something that shmpool relies on.
    """
    _strategy.enable(_config.resolve(size, max_size, directory))


def disable() -> None:
    """Return to the previous strategy. Live tensors stay valid; running workers keep the pool."""
    _strategy.disable()


def empty(*size: Any, **options: Any) -> torch.Tensor:
    """``torch.empty``, but in a loader's worker a CPU tensor is in the pool.

    It then reaches the trainer uncopied, so the worker must not write to it after returning it.
    """
    if _process.worker is None or options.get("out") is not None or options.get("pin_memory"):
        return torch.empty(*size, **options)
    probe = torch.empty(0, device=options.get("device"), layout=options.get("layout"))
    if not probe.is_cpu or probe.layout is not torch.strided:
        return torch.empty(*size, **options)
    options["device"] = "meta"
    like = torch.empty(*size, **options)
    storage = _storage.for_a_batch(like.nbytes).untyped_storage()
    tensor = _storage.view_of(storage, like.dtype, 0, like.shape, like.stride())
    return tensor.requires_grad_(like.requires_grad)


_strategy.register()
