"""Jobs for `shmpool compare`. Usage: compared.py NAME [ARGUMENT...]

A job appends what the test should know to the file that NOTES names.
"""

import hashlib
import itertools
import mmap
import os
import queue
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    get_worker_info,
)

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


def ordinary(method="fork"):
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
    read(DataLoader(Drawn(), collate_fn=lambda _: {"image": np.random.default_rng().random(2)}))


def prefetched(loader, count, ahead):
    """Yield `count` batches, which a thread has read together with `ahead` more."""
    ready = queue.Queue()
    batches = itertools.islice(loader, count + ahead)
    thread = threading.Thread(target=lambda: [ready.put(each) for each in batches], daemon=True)
    thread.start()
    yield from (ready.get() for _ in range(count))
    thread.join()


def verdicts():
    """A loader for each verdict that is easy to get wrong."""
    collates = [
        lambda indices: {"x": indices[0], "ops": [{"id": os.getpid()}] * 2},
        lambda indices: {"x": indices[0] + (ON and indices == [2]), "id": os.getpid()},
        lambda _: [os.getpid()],
    ]
    read(itertools.chain(*[DataLoader(range(4), collate_fn=each) for each in collates]))
    loader = DataLoader(range(100))
    for _ in range(2):
        read(prefetched(loader, 3, ahead=1 + ON))
    read(DataLoader(range(3 if ON else 4)))


class Records(Dataset):
    def __init__(self, counts_reads):
        self.records = [{"text": f"{index:0200}", "reads": 0} for index in range(20_000)]
        self.counts_reads = counts_reads

    def __getitem__(self, index):
        self.records[index]["reads"] += self.counts_reads
        return dict(self.records[index])


def shared():
    """The second dataset writes to its records, which sharing does not allow."""
    options = {"sampler": [0, 1, 0], "num_workers": 1, "multiprocessing_context": "fork"}
    datasets = Records(False), Records(True)
    read(itertools.chain(*[DataLoader(each, **options) for each in datasets]))
    note(os.environ["SHMPOOL"], type(datasets[0].records) is list)


def views():
    def make(_):
        volume = torch.rand(6, 40, 300)
        found = volume[..., -1], volume[:, 2:9, :200], volume.permute(2, 0, 1), volume[::2]
        return [*found, volume[0, 0].expand(4, -1), *(each.numpy() for each in found)]

    collates = [
        make,
        lambda _: make(_)[0].contiguous() if ON else make(_)[0],
        lambda _: torch.ones(2, requires_grad=not ON),
    ]
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    read(itertools.chain(*[DataLoader(range(2), collate_fn=each, **options) for each in collates]))


def saves(how="loop"):
    """It rewrites a file after every fourth step, which takes a while."""

    def save():
        with open(os.environ["NOTES"] + ".saved", "w") as file:
            note("began")
            time.sleep(0.6)
            file.write("whole")
        note("saved")

    loader = DataLoader(range(100))
    for step, _ in enumerate(prefetched(loader, 100, 0) if how == "prefetch" else loader, 1):
        if step % 4 == 0:
            threading.Thread(target=save).start() if how == "thread" else save()


def saves_on_one_rank():
    torch.distributed.init_process_group("gloo")
    for step, batch in enumerate(DataLoader(range(100)), 1):
        torch.distributed.all_reduce(batch)
        if step == 4 and torch.distributed.get_rank() == 0:
            note("began")
            time.sleep(0.6 if os.path.getsize(os.environ["NOTES"]) > 6 else 12)
            note("saved")


class Stream(IterableDataset):
    def __init__(self, length, is_sharded, noise=0):
        self.length, self.is_sharded, self.noise = length, is_sharded, noise

    def __iter__(self):
        worker = get_worker_info() if self.is_sharded else None
        start, step = (worker.id, worker.num_workers) if worker else (0, 1)
        for index in range(start, self.length, step):
            yield index, torch.rand(self.noise)


def streams():
    short = Stream(8, False), Stream(8, False, 2), Stream(8, True, 2)
    endless = Stream(10**6, False), Stream(10**6, False, 2)
    for loader in [DataLoader(stream, 2) for stream in (*short, *endless)]:
        read(loader if loader.dataset in short else itertools.islice(loader, 6))


def pins():
    """Shared memory with no descriptor, as pinned memory is, beside a file that is not mapped."""
    pinned, unmapped = mmap.mmap(-1, 256 << 20), os.memfd_create("unmapped")
    np.frombuffer(pinned, "u1").fill(1)
    os.posix_fallocate(unmapped, 0, ON * (128 << 20) + 1)
    read(DataLoader(range(100)))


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


def slow_to_start():
    """On its own clock, workers take 20 s to start and speed each step up. A first step is long."""
    now = [0.0]
    time.perf_counter = lambda: now[0]

    def spend(seconds):
        now[0] += seconds

    class Sampler:
        def __len__(self):
            return 8

        def __iter__(self):
            spend(20 if loader.num_workers else 0)
            return iter(range(8))

    for step_alone in (2, 10):
        loader = DataLoader(range(8 + step_alone), sampler=Sampler())
        for number, _ in enumerate(loader):
            spend(100 if number == 0 else 1 if loader.num_workers else step_alone)


def by_strategy():
    torch.multiprocessing.set_sharing_strategy("shmpool")
    ordinary()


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
