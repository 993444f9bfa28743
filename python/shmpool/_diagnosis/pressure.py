"""One warning before a cgroup's limit is reached.

Where the whole container is killed at its limit, nobody is left to report it afterwards.
"""

import contextlib
import math
import time

import psutil

from .. import _pool
from .._errors import amount
from .._log import logger
from . import usage
from .watch import Watch

INTERVAL = 0.1
_THRESHOLD = 0.9

_due = 0.0


def check(watch: Watch) -> None:
    """Call freely: it looks only now and then, and spends at most 0.5% of the time on it."""
    global _due
    now = time.monotonic()
    if now < _due:
        return
    _due = now + INTERVAL
    # Not Exception, which would swallow what a signal handler raises in the meantime.
    with contextlib.suppress(OSError, psutil.Error):
        began = time.thread_time()
        room = _pool.memory().cgroup()
        _due = now + min(max(INTERVAL, 200 * (time.thread_time() - began)), 2.0)
        if room is not None and room.available <= (1 - _THRESHOLD) * room.limit:
            _due = math.inf
            logger.warning(
                "shmpool: %s of the cgroup's memory limit of %s is in use, page cache aside. At"
                " the limit the kernel kills a process, or the whole container.\n%s",
                amount(room.limit - room.available),
                amount(room.limit),
                usage.describe(watch, room, after_kill=False),
            )
