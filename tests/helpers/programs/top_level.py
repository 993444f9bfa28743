"""Enables the pool outside the main guard, so spawned workers run that line too."""

from torch.multiprocessing import set_sharing_strategy

import shmpool
from support import items

set_sharing_strategy("shmpool")
RESERVED_ON_IMPORT = shmpool.stats().reserved_bytes


def reserved(_):
    return RESERVED_ON_IMPORT, shmpool.stats().reserved_bytes


if __name__ == "__main__":
    print(RESERVED_ON_IMPORT, *next(iter(items(reserved, multiprocessing_context="spawn"))))
