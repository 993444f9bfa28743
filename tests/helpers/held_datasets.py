"""Datasets that report what a worker holds, and the shared copies that processes have."""

import contextlib
import os
from pathlib import Path

from support import loader, unchanged


class Holding:
    """Item `index` is ``look(self)`` in worker `index`."""

    def __init__(self, look=id, **parts):
        vars(self).update(parts, look=look)

    def __getitem__(self, index):
        return self.look(self)


def workers(dataset, count=2, method="forkserver", **options):
    options = {"collate_fn": unchanged, "multiprocessing_context": method} | options
    return loader(dataset, None, sampler=range(count), num_workers=count, **options)


def copies(pids=("self",)):
    """The inode of each copy of a dataset, or of its pickle, that those processes have."""
    names, found = ("shmpool-dataset", "shmpool-pickle", "shmpool-arguments"), set()
    for pid in pids:
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        found |= {int(line.split()[4]) for line in lines if any(name in line for name in names)}
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if any(name in os.readlink(link) for name in names):
                    found.add(link.stat().st_ino)
    return found
