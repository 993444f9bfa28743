"""A pool with room for only a few batches, and loaders that fill it."""

import time

import numpy as np
import torch

import shmpool
from support import MIB, check, loader

HELD_BACK = "prefetching is being held back"


def make_room_for(count, batch=2 * MIB):
    """Each batch gets a few pages more, for its labels and its pickle."""
    shmpool.enable(max_size=count * (batch + 32768))


def patient(dataset, batch_size=2, **options):
    """Like most programs, it sets no time-out."""
    defaults = {"timeout": 0, "multiprocessing_context": "fork", "prefetch_factor": 4}
    return loader(dataset, batch_size, **defaults | options)


def slowly(batches):
    """A loop that keeps nothing, and pauses now and then so that the workers fill the pool."""
    for number, batch in enumerate(batches):
        time.sleep(0.1 if number % 16 == 0 else 0)
        yield batch


def stack_arrays(samples):
    rows, labels = zip(*samples, strict=True)
    return np.stack([row.numpy() for row in rows]), np.array(labels)


def indices(batches):
    return [index for batch in batches for index in check(map(torch.as_tensor, batch))]
