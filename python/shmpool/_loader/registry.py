"""This process's running loaders: the iterators that have workers and are to use the pool."""

import os
import weakref
from typing import Any

SESSION = "_shmpool_session"  # the attribute in which an iterator keeps its LoaderSession

running = weakref.WeakKeyDictionary[Any, None]()
os.register_at_fork(after_in_child=running.clear)


def iterators() -> list[Any]:
    """It is safe while other threads add more."""
    return [each for reference in running.keyrefs() if (each := reference()) is not None]


def sessions() -> list[Any]:
    return [session for each in iterators() if (session := getattr(each, SESSION, None))]
