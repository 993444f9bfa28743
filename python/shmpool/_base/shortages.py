"""The words for running out of room. The extension raises its refusals through `_word`."""

import contextlib
import os
from collections.abc import Iterator

from . import _core
from .errors import RAISE_MEMORY_LIMIT, OutOfSharedMemoryError, Shortage, amount
from .interrupts import ignoring
from .runtime import runtime

FOR_A_BATCH = "allocate {} for a batch"


def reworded(
    error: OutOfSharedMemoryError, action: str, size: int, directory: str | None = None
) -> OutOfSharedMemoryError:
    """The same refusal, said of an `action` that has a ``{}`` for the size."""
    return error if error.shortage is None else _word(error.shortage, action, size, directory)


@contextlib.contextmanager
def trying_to(action: str, size: int, directory: str | None = None) -> Iterator[None]:
    try:
        yield
    except OutOfSharedMemoryError as error:
        raise reworded(error, action, size, directory) from None


def _word_any(*figures: object) -> OutOfSharedMemoryError:
    shortage = Shortage(*figures)  # type: ignore[arg-type]
    action = "get {} of shared memory" if shortage.request else "use shared memory"
    return _word(shortage, action, shortage.request, None)


def _word(
    shortage: Shortage, action: str, size: int, directory: str | None
) -> OutOfSharedMemoryError:
    memory = None
    with ignoring(OSError):
        if shortage.limit in ("cgroup", "host"):
            headroom = runtime.headroom()
            memory = headroom.cgroup() if shortage.limit == "cgroup" else headroom.host()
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
            f" Up to {amount(memory.doubtful)} of what is in use may be {memory.doubt}. If the job"
            " does fit, set SHMPOOL_MEMORY_CHECK=off."
        )
    error = OutOfSharedMemoryError(words)
    error.shortage = shortage
    return error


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


_core.word_shortages_with(_word_any)
