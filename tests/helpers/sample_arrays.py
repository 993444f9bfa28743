"""numpy arrays of every layout and kind of element."""

import numpy as np

COPIED, IN_PLACE = 100, 1001  # rows


def numbers(rows):
    return np.arange(rows * 300.0).reshape(rows, 300)


ARRAYS = {
    "small": lambda _: np.arange(5),
    "0-d": lambda _: np.array(3),
    "empty": lambda _: np.empty((0, 3)),
    "large": numbers,
    "fortran": lambda rows: numbers(rows).T,
    "reversed and stepped": lambda rows: numbers(rows)[::-1, ::2],
    "broadcast and read-only": lambda rows: np.broadcast_to(np.arange(300), (rows, 300)),
    "big-endian": lambda rows: numbers(rows).astype(">f4"),
    "dates": lambda rows: np.arange(300 * rows).astype("datetime64[s]"),
    "text": lambda rows: numbers(rows).astype("U8"),
    "objects": lambda rows: numbers(rows).astype(object),
    "structured": lambda rows: np.ones(300 * rows, dtype=[("a", "i4"), ("b", "f8", 2)]),
    "masked": lambda rows: np.ma.masked_less(numbers(rows), 10),
    "matrix": lambda rows: numbers(rows).view(np.matrix),
}
