"""A script that never names shmpool. Usage: plain.py START_METHOD [SAMPLE_BYTES [custom]]"""

import sys

import torch

from support import Numbered, check_epoch, loader, stack

if __name__ == "__main__":
    method, size, custom = sys.argv[1], int([*sys.argv, 4096][2]), "custom" in sys.argv
    options = {"collate_fn": stack if custom else None, "multiprocessing_context": method}
    check_epoch(loader(Numbered(12, size), **options), 12)
    pooled = sys.modules["shmpool"].stats().allocations if "shmpool" in sys.modules else 0
    print(torch.multiprocessing.get_sharing_strategy(), pooled >= 12)
