"""This process's running loaders: the iterators that have workers and are to use the pool."""

import os
import weakref
from typing import Any

SESSION = "_shmpool_session"  # the attribute in which an iterator keeps its LoaderSession

_iterators = weakref.WeakKeyDictionary[Any, None]()
os.register_at_fork(after_in_child=_iterators.clear)


def add(iterator: object) -> None:
    _iterators[iterator] = None


def remove(iterator: object) -> None:
    del _iterators[iterator]


def has(iterator: object) -> bool:
    return iterator in _iterators


def iterators() -> list[Any]:
    """It is safe while other threads add more."""
    return [each for reference in _iterators.keyrefs() if (each := reference()) is not None]


def sessions() -> list[Any]:
    return [session for each in iterators() if (session := getattr(each, SESSION, None))]
