"""A reserved, reused shared-memory pool for the tensors that PyTorch sends between processes.

Opt in with ``SHMPOOL=1``, ``torch.multiprocessing.set_sharing_strategy("shmpool")`` or `enable`.
"""

import os
from typing import TYPE_CHECKING, Any

from . import _activate
from ._base import config
from ._base.errors import OutOfSharedMemoryError
from ._pool import Stats, stats, trim

if TYPE_CHECKING:
    from ._diagnostics.epochs.account import EpochReport, epoch_report
    from ._share.dataset import share
    from ._share.nodes import once_per_node
    from ._shared_list.mapping import SharedDict
    from ._shared_list.sequence import SharedList
    from ._tensors.storages import empty

# These need torch, which a child that only passes arrays should not have to import.
_WITH_TORCH = {
    "SharedDict": "_shared_list.mapping",
    "SharedList": "_shared_list.sequence",
    "share": "_share.dataset",
    "once_per_node": "_share.nodes",
    "empty": "_tensors.storages",
    "EpochReport": "_diagnostics.epochs.account",
    "epoch_report": "_diagnostics.epochs.account",
}

__version__ = config.VERSION
__all__ = [
    "EpochReport",
    "OutOfSharedMemoryError",
    "SharedDict",
    "SharedList",
    "Stats",
    "disable",
    "empty",
    "enable",
    "epoch_report",
    "once_per_node",
    "share",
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
            ``SHMPOOL_SIZE``, then to 8 MiB.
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
    _activate.enable(config.resolve(size, max_size, directory))


def disable() -> None:
    """Return to the previous strategy. Live tensors stay valid; running workers keep the pool."""
    _activate.disable()


def __getattr__(name: str) -> Any:
    if name not in _WITH_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(_activate.load(_WITH_TORCH[name]), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_activate.register()
