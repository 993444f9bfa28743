"""The policy for interrupts: a Ctrl-C, or any other exception that a signal handler raises.

Python runs a handler on the main thread, between any two statements or inside a blocking call. Its
exception then seems to come from the code that was running, which may be shmpool's.

The rule is that such an exception reaches the program at once and unchanged, and leaves every
loader and queue usable.

- Code that catches a class which a handler could raise, such as OSError or Exception, does so with
  `ignoring`, or asks `is_interrupt`. Nothing is tried again to find out whose exception it was.
- A step that takes a lock or a semaphore, or reads a packet, stores the result in the same step
  of the interpreter, or is one call into C++.
- A batch stays first in line until it has been opened whole. So one whose unpickling is interrupted
  is unpickled anew by the next call, where stock would lose it and hang.

There are two limits. A handler is known only while it is installed, so the exception of one that
removes itself first is taken for that of the code which it interrupted. And a message that is
interrupted between its pickling and its write keeps its blocks until its pipe is closed.
"""

import contextlib
import functools
import signal
import traceback
from types import CodeType
from typing import Any

INTERRUPTED = 128 + signal.SIGINT  # the exit status of a worker that SIGINT has ended


def is_interrupt(error: BaseException) -> bool:
    """Whether the exception has come out of one of the program's signal handlers."""
    passed = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    handlers = filter(callable, map(signal.getsignal, range(1, signal.NSIG)))
    return not passed.isdisjoint(map(_code_of, handlers))


class ignoring(contextlib.suppress):
    """An interrupt gets through."""

    def __exit__(self, kind: Any, error: Any, trace: Any) -> bool:
        return bool(kind) and super().__exit__(kind, error, trace) and not is_interrupt(error)


def _code_of(handler: Any) -> CodeType | None:
    if isinstance(handler, functools.partial):
        return _code_of(handler.func)
    code = getattr(handler, "__code__", None) or getattr(handler.__call__, "__code__", None)
    return code if isinstance(code, CodeType) else None
