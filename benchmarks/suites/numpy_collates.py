"""Transport's collates as a user of Grain writes them, so that its workers need no torch."""

from typing import Any

import numpy as np


def copies(samples: list[Any]) -> list[Any]:
    return [(image.copy(), {k: v.copy() for k, v in target.items()}) for image, target in samples]


def pad(samples: list[Any]) -> Any:
    batch = np.zeros((len(samples), max(map(len, samples)), samples[0].shape[1]), samples[0].dtype)
    for row, sample in zip(batch, samples, strict=True):
        row[: len(sample)] = sample
    return batch
