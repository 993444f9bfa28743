"""The words for running out of room."""

import os

from . import _core
from ._interrupts import ignoring as ignoring

RAISE_MEMORY_LIMIT = (
    "raise the memory limit (docker run --memory, Kubernetes resources.limits.memory, Slurm --mem)"
)
KEEP_CLONES = (
    "Keep clones of the parts you need (tensor.clone(), array.copy()), not batches or views of"
    " them: each one kept holds its memory in the pool."
)
_DOUBTS = {
    "kernel_memory": "kernel memory, which cgroup v1 counts as used though much of it may be cached"
    " directory entries",
    "page_cache": "page cache, which this kernel does not report apart from other memory",
    "zfs_cache": "ZFS's cache, which the kernel counts as used",
}
SHARE = "reserve {} for a shared tensor"
PREFETCH_LESS = "Lower num_workers or prefetch_factor, so that fewer batches are in flight."


class OutOfSharedMemoryError(RuntimeError):
    """Shared memory was asked for and could not be reserved. Live tensors are unharmed."""

    __module__ = "shmpool"


def amount(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.1f}".removesuffix(".0") + f" {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def no_room(
    shortage: _core.Shortage,
    action: str,
    size: int,
    directory: str | None = None,
    memory: _core.MemoryLimit | None = None,
) -> OutOfSharedMemoryError:
    """Word a refusal. `action` has a ``{}`` for the size, and `memory` is the limit that binds."""
    bound = shortage.bound
    left = (
        f"{amount(bound)}{' (memory.high)' if memory and memory.throttles else ''} has"
        f" {amount(shortage.room)} left, and some must stay free for private memory"
    )
    throttles = memory is not None and memory.throttles
    raise_limit = "raise it (systemd's MemoryHigh)" if throttles else RAISE_MEMORY_LIMIT
    reasons = {
        "max_size": f"the pool may not grow past max_size={amount(bound)}. To make room, raise"
        " max_size (SHMPOOL_MAX_SIZE)",
        "cgroup": f"the cgroup's memory limit of {left}. To make room, {raise_limit};"
        " --shm-size does not help",
        "host": f"the machine's memory of {left}. To make room, stop other programs or use a"
        " machine with more memory",
        "file_system": _full(directory),
        "address_space": f"this process's address space limit of {amount(bound)} has"
        f" {amount(shortage.room)} left. To make room, raise ulimit -v (RLIMIT_AS)",
        "largest_pool": f"a pool spans {amount(bound)} on this machine, and has no gap that large",
        "file_size": f"the file size limit allows only {amount(bound)}. To make room, raise"
        " ulimit -f",
        "blocks": f"the pool's table is full, at its limit of {bound} live blocks. To make room,"
        " join small tensors with torch.cat or keep clones of them",
        "processes": f"the pool's table is full, at its limit of {bound} processes. To make room,"
        " use fewer workers",
    }
    request = action.format(f"{amount(size)} ({size} bytes)")
    words = f"shmpool could not {request}: {reasons[shortage.limit]}."
    if memory is not None and memory.doubt is not None and memory.doubtful >= size:
        words += (
            f" Up to {amount(memory.doubtful)} of what is in use may be {_DOUBTS[memory.doubt]}."
            " If the job does fit, set SHMPOOL_MEMORY_CHECK=off."
        )
    return OutOfSharedMemoryError(words)


def _full(directory: str | None) -> str:
    if not directory:
        return (
            "the kernel refused the memory. To make room, free some or relax vm.overcommit_memory"
        )
    space = os.statvfs(directory)
    return (
        f"{directory} is too small, with {amount(space.f_bavail * space.f_frsize)} free of"
        f" {amount(space.f_blocks * space.f_frsize)}. To make room, enlarge it (for /dev/shm:"
        " docker run --shm-size), or unset directory (SHMPOOL_DIR) to use a memfd, which has no"
        " such limit"
    )


def who_filled_the_pool(held: int, in_flight: int, batch: int) -> str:
    """The trainer's half of a worker's refusal. `batch` is the size of the refused batch."""
    # A plain loop holds one batch while it asks for the next.
    if held >= in_flight and held > 1.5 * batch:
        remedy = KEEP_CLONES
    elif in_flight > batch:
        remedy = PREFETCH_LESS
    else:
        remedy = "There is little to let go of: if the limit must stay, lower batch_size."
    return (
        f"The program still holds {amount(held)} of batches, and {amount(in_flight)} more were in"
        f" flight. {remedy}"
    )
