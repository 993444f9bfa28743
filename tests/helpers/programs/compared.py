"""Jobs for `shmpool compare`. Usage: compared.py NAME [ARGUMENT...]

A job appends what the test should know to the file that NOTES names.
"""

import hashlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset

ON = os.environ["SHMPOOL"] == "1"
DRAWN_ON_IMPORT = torch.rand(()), np.random.rand(), random.random()


class Drawn(Dataset):
    """Its samples depend on every global generator, and on the hash seed."""

    def __init__(self, length=16, change=None, size=8192):
        self.length, self.change, self.size = length, change, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image = torch.rand(self.size) + DRAWN_ON_IMPORT[0]
        draws = [np.random.rand(), random.random(), hash("text"), *DRAWN_ON_IMPORT[1:]]
        if self.change:
            self.change(index, image)
        return {"index": index, "image": image, "draws": draws}


def note(*words):
    with open(os.environ["NOTES"], "a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def read(batches):
    for _ in batches:
        pass


def plain(method="fork"):
    read(DataLoader(Drawn(), 2, shuffle=True, num_workers=1, multiprocessing_context=method))
    note(os.environ["SHMPOOL"], "shmpool" in sys.modules)


def subsets():
    """Two subsets of one length, and a loader that is made anew, for ever."""
    whole = Drawn()
    halves = [DataLoader(Subset(whole, range(at, at + 8)), 2, shuffle=True) for at in (0, 8)]
    with tempfile.TemporaryDirectory():
        for _ in itertools.count():
            for loader in (*halves, DataLoader(Drawn(4), 2)):
                for _ in loader:
                    note(os.environ["SHMPOOL"], "shmpool" in sys.modules, loader.num_workers)


def planted():
    def change(index, image):
        if ON and index == 35:
            image.view(torch.int32)[-1] ^= 1

    read(DataLoader(Drawn(40, change), 2, num_workers=1, multiprocessing_context="fork"))


def short():
    read(DataLoader(Drawn(14 if ON else 16), 2))


def unseeded():
    read(DataLoader(Drawn(change=lambda _, image: image.add_(np.random.default_rng().random()))))


def unordered():
    dataset = Drawn(change=lambda *_: time.sleep(random.SystemRandom().random() / 50))
    read(DataLoader(dataset, num_workers=2, in_order=False, multiprocessing_context="fork"))


def clocked():
    """On its own clock a batch takes 3 s on stock and 1 s on shmpool, and a step takes 1 s."""
    now, sha256 = [0.0], hashlib.sha256

    def spend(seconds):
        now[0] += seconds

    time.perf_counter = lambda: now[0]
    hashlib.sha256 = lambda: spend(1000) or sha256()
    unequal = Drawn(4, lambda index, _: spend(7 if index == 0 else 1 if ON else 3))
    for dataset in (unequal, Drawn(3, lambda *_: spend(1)), unequal):
        for _ in DataLoader(dataset):
            spend(1)


def by_strategy():
    torch.multiprocessing.set_sharing_strategy("shmpool")
    plain()


def ranks():
    torch.distributed.init_process_group("gloo")
    dataset = Drawn(1000, lambda index, image: image.add_(ON and index == 7))
    sampler = DistributedSampler(dataset, shuffle=False)
    for batch in DataLoader(dataset, sampler=sampler, num_workers=1):
        torch.distributed.all_reduce(batch["image"])


def stubborn(seconds, strategy="file_descriptor"):
    """It traps the signals that ask it to end, and starts a daemon that ignores them."""
    torch.multiprocessing.set_sharing_strategy(strategy)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: note("trapped"))
    subprocess.run(["setsid", "-f", "sh", "-c", "trap '' TERM INT HUP; sleep 600"], check=True)
    for _ in DataLoader(Drawn(10**6), 2, num_workers=2, multiprocessing_context="fork"):
        note("batch")
        time.sleep(float(seconds))


def large(collate=""):
    """Each batch is larger than a 64 MB /dev/shm."""
    options = {"collate_fn": lambda samples: samples[0]} if collate else {}
    dataset = Drawn(3, size=17 << 20)
    read(DataLoader(dataset, num_workers=1, multiprocessing_context="fork", **options))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
