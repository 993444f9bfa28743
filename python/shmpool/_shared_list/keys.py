"""The hash table behind a SharedDict: which keys it takes, and how it finds them.

Equal keys have one encoding in every process, and no encoding is the start of another. A slot of
the table holds the offset at which a key's encoding starts, or zero if it is empty.
"""

import marshal
import numbers
import operator
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

_EXACT = frozenset((int, str, bytes))
_NO_EQUAL = object()
_VERSION = 2  # of marshal; what the later ones write depends on an object's identity


def encode(key: Any, storing: bool = False) -> bytes:
    """Empty if no key that can be stored is equal to it. Raises TypeError if it is unhashable."""
    if type(key) not in _EXACT and not (type(key) is tuple and _EXACT.issuperset(map(type, key))):
        key = _built_in(key, storing)
    return b"" if key is _NO_EQUAL else marshal.dumps(key, _VERSION)


def probe(slots: Sequence[int], data: bytearray | memoryview, encoded: bytes | bytearray) -> int:
    """The index of the slot that leads to the key in `data`, or of the empty one where it goes."""
    index = zlib.crc32(encoded) % len(slots)
    while (start := slots[index]) and data[start : start + len(encoded)] != encoded:
        index -= 1  # a negative one counts from the end
    return index


def _built_in(key: object, storing: bool) -> object:
    """The key of exact built-in types that a dict takes for the same as `key`, or _NO_EQUAL.

    A float or a fraction may find an integer, but is not itself stored.
    """
    expected = hash(key)
    found: object
    if isinstance(key, tuple):
        found = tuple(_built_in(part, storing) for part in key)
    elif isinstance(key, str):
        found = str.__str__(key)
    elif isinstance(key, bytes | memoryview):
        found = bytes(memoryview(key))
    elif isinstance(key, (np.integer, np.bool_, numbers.Integral if storing else numbers.Number)):
        try:
            found = int(getattr(key, "real", 0))
        except (OverflowError, TypeError, ValueError):  # such as infinity and NaN
            return _NO_EQUAL
    else:
        try:
            found = operator.index(key)  # type: ignore[arg-type]
        except TypeError:
            return _NO_EQUAL
    return found if hash(found) == expected and found == key else _NO_EQUAL
