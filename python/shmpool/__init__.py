"""A reserved, reused shared-memory pool for the batches of PyTorch's DataLoader.

Opt in with ``SHMPOOL=1``, ``torch.multiprocessing.set_sharing_strategy("shmpool")`` or `enable`.
"""

import os
from typing import Any

import torch

from . import _config, _pool
from ._errors import OutOfSharedMemoryError
from ._pool import Stats, stats, trim
from ._shared_list.sequence import SharedList
from ._torch import strategy as _strategy
from ._torch import tensors as _tensors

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
    """Send the batches of loaders started from now on through the pool, and reserve it.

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
    if _pool.serving is None or torch.device(options.get("device") or "cpu").type != "cpu":
        return torch.empty(*size, **options)
    options["device"] = "meta"
    like = torch.empty(*size, **options)
    storage = _tensors.new_storage(_pool.serving, like.nbytes)
    tensor = _tensors.view_of(storage, 0, (like.dtype, like.shape, like.stride()))
    return tensor.requires_grad_(like.requires_grad)


_strategy.register()
