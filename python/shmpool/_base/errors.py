"""The error for running out of room, and the words that several messages have in common."""

from typing import NamedTuple

RAISE_MEMORY_LIMIT = (
    "raise the memory limit (docker run --memory, Kubernetes resources.limits.memory, Slurm --mem)"
)
KEEP_CLONES = (
    "Keep clones of the parts you need (tensor.clone(), array.copy()), not batches or views of"
    " them: each one kept holds its memory in the pool."
)
PREFETCH_LESS = "Lower num_workers or prefetch_factor, so that fewer batches are in flight."


class Shortage(NamedTuple):
    limit: str  # the name of the limit that binds; csrc/os/errors.h lists them
    bound: int  # its value
    room: int  # how much of it was left
    request: int  # the size of the block that was asked for, if one was


class OutOfSharedMemoryError(RuntimeError):
    """Shared memory was asked for and could not be reserved. Live tensors are unharmed."""

    __module__ = "shmpool"
    shortage: Shortage | None = None

    @property
    def limit(self) -> str | None:
        return self.shortage.limit if self.shortage else None


def amount(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.1f}".removesuffix(".0") + f" {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
