"""When a worker keeps a batch's private buffer for the next one. csrc/spare.h says why and how."""

import functools
import os

from .. import _core

SMALLEST = 4 << 20
PATIENCE = 0.02  # seconds; a worker that idles for longer has time to fault a new buffer in

drop = _core.drop_spare


def keep(address: int) -> None:
    if _intercepted():
        _core.keep_spare(address)


@functools.cache
def _intercepted() -> bool:
    """Leave malloc alone if the user has tuned or replaced it."""
    tuned = any(name.startswith("MALLOC_") for name in os.environ)
    named = os.environ.get("GLIBC_TUNABLES", "") + os.environ.get("LD_PRELOAD", "")
    return not tuned and "alloc" not in named and _core.intercept_malloc("libc10.so")
