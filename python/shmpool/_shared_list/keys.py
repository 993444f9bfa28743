"""Which keys a SharedDict takes, and which others a dict would find them by."""

import numbers

import numpy as np

NO_EQUAL = object()


def built_in(key: object, storing: bool = False) -> object:
    """The key of exact built-in types that a dict takes for the same as `key`, or NO_EQUAL.

    A float or a fraction may find an integer, but is not itself stored.

    Raises:
        TypeError: The key is unhashable.
    """
    expected = hash(key)
    found: object
    if isinstance(key, tuple):
        found = tuple(built_in(part, storing) for part in key)
    elif isinstance(key, str):
        found = str.__str__(key)
    elif isinstance(key, bytes | memoryview):
        found = bytes(memoryview(key))
    elif isinstance(key, (numbers.Integral if storing else numbers.Number, np.bool_)):
        try:
            found = int(getattr(key, "real", 0))
        except (OverflowError, TypeError, ValueError):  # such as infinity and NaN
            return NO_EQUAL
    else:
        return NO_EQUAL
    return found if hash(found) == expected and found == key else NO_EQUAL
