"""What eight workers add to a job's memory as they read a dataset of many Python objects.

In `growth`, persistent workers read every record whole, in three shuffled epochs. A fork server
has imported the libraries before the first figure is taken, and the source `share` has the pool on.
In `share`, the pool is off, each sample also sleeps for a millisecond, and the same records are
read in turn from a dataset that is shared and from one that is not.
"""

import contextlib
import gc
import io
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

import fixtures
from measure import MIB, Memory, announce, rollup
from suite import STOCK, Figures, Suite, Workload

WORKERS, BATCH_SIZE, EPOCHS = 8, 64, 3
SAMPLE_SECONDS = 0.001


def chats() -> list[Any]:
    def turn(number: int, place: int) -> dict[str, str]:
        text = f"turn {place} of chat {number}. " * (10 + (number + place) % 40)
        return {"role": ("user", "assistant")[place % 2], "content": text}

    return [{"id": n, "messages": [turn(n, place) for place in range(6)]} for n in range(32_000)]


def read_chat(chat: Any) -> float:
    return sum(len(each["role"]) + len(each["content"]) for each in chat["messages"])


def paths() -> list[Any]:
    return [
        Path(f"/data/imagenet/train/n{n % 1000:08}/n{n % 1000:08}_{n:09}.JPEG")
        for n in range(600_000)
    ]


def read_path(path: Path) -> float:
    return len(str(path))


def tensors() -> list[Any]:
    return [
        {"ids": torch.arange(n, n + 64), "mask": torch.ones(64), "label": torch.tensor(n % 10)}
        for n in range(70_000)
    ]


def read_tensors(record: Any) -> float:
    return sum(each.numel() for each in record.values()) + record["label"].item()


def tokens() -> list[Any]:
    return [[*range(300 + n % 30_000, 556 + n % 30_000 + n % 512)] for n in range(9_000)]


def records() -> dict[int, Any]:
    def part(number: int, place: int) -> dict[str, Any]:
        return {
            "category": (number + place) % 80,
            "area": number / 3,
            "box": [number / side for side in range(1, 5)],
            "points": [number / point for point in range(1, 17)],
        }

    return {
        n: {"file_name": f"images/train/{n:012}.jpg", "objects": [part(n, k) for k in range(5)]}
        for n in range(30_000)
    }


def read_record(record: Any) -> float:
    sums = (each["area"] + sum(each["box"]) + sum(each["points"]) for each in record["objects"])
    return sum(sums, float(len(record["file_name"])))


def coco() -> Any:
    from torchvision.datasets import CocoDetection

    folder = fixtures.made_by(fixtures.write_coco)
    with contextlib.redirect_stdout(io.StringIO()):
        return CocoDetection(str(folder), str(folder / "annotations.json"))


def read_coco(sample: Any) -> float:
    image, annotations = sample
    sums = (sum(each["bbox"]) + sum(each["segmentation"][0]) for each in annotations)
    return sum(sums, float(image.width))


class Data(NamedTuple):
    title: str
    build: Callable[[], Any]
    read: Callable[[Any], float]
    needs: tuple[str, ...] = ()


DATA = {
    "chats": Data("conversations with long text", chats, read_chat),
    "paths": Data("`pathlib` paths", paths, read_path),
    "tensors": Data("dicts of three small tensors", tensors, read_tensors),
    "tokens": Data("lists of token ids", tokens, sum),
    "records": Data("nested records in a dict by id", records, read_record),
    "coco": Data("`CocoDetection`", coco, read_coco, ("torchvision", "pycocotools.coco")),
}


class Reader(Dataset[float]):
    def __init__(self, data: Data, sleep: float = 0) -> None:
        gc.disable()  # Collections would double the time that building takes.
        self.items, self.read, self.sleep = data.build(), data.read, sleep
        gc.collect()
        gc.enable()

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> float:
        if self.sleep:
            time.sleep(self.sleep)
        return self.read(self.items[index])


def freeze(_: int) -> None:
    gc.freeze()


def train(name: str, source: str, _: str) -> None:
    name, _, method = name.rpartition("-")
    data = DATA[name]
    for module in (*data.needs, "shmpool"):  # A library's own memory is no part of the dataset's.
        __import__(module)
    context = multiprocessing.get_context(method)
    if source == "share":
        sys.modules["shmpool"].enable()
    context.set_forkserver_preload(["torch", "numpy.random", *data.needs])
    list(DataLoader([0], num_workers=1, multiprocessing_context=context))
    memory = Memory()
    before = memory.root.memory_info().rss
    dataset = Reader(data)
    size = (memory.root.memory_info().rss - before) / MIB
    unshared = memory.sample()
    if source == "share":
        sys.modules["shmpool"].share(dataset)
    elif source == "gc.freeze":
        gc.freeze()
    loader = DataLoader(
        dataset,
        max(BATCH_SIZE, len(dataset) // 500),  # so that sending batches takes little of the time
        shuffle=True,
        num_workers=WORKERS,
        persistent_workers=True,
        multiprocessing_context=context,
        worker_init_fn=freeze if source == "gc.freeze" else None,
    )
    base, began = memory.sample(), time.monotonic()
    samples = sum(len(batch) for _ in range(EPOCHS) for batch in loader)
    took = time.monotonic() - began
    workers = loader._iterator._workers
    announce(
        began=began,
        seconds=took,
        per_s=samples / took,
        dataset_mib=size,
        base_mib=base,
        saved_mib=unshared - base,  # by the remedy itself, before any worker has started
        added_mib=memory.sample() - base,
        worker_mib=max(rollup(each.pid)["Private_Dirty:"] for each in workers) / MIB,
    )
    del loader, workers
    os._exit(0)  # Freeing the dataset would only keep the next case waiting.


def peak_rss() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def samples_per_s(dataset: Reader, seconds: float) -> float:
    """After the first batch of each worker, so that the start of the workers is left out."""
    count = WORKERS * BATCH_SIZE * (1 + max(1, round(seconds / SAMPLE_SECONDS / BATCH_SIZE)))
    sampler = RandomSampler(dataset, num_samples=count, generator=torch.Generator().manual_seed(0))
    batches = iter(DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=WORKERS))
    arrivals = [time.monotonic() for _ in batches]
    return (count - WORKERS * BATCH_SIZE) / (arrivals[-1] - arrivals[WORKERS - 1])


def cost_of_sharing(data: Data) -> Callable[[str, float], Figures]:
    def measure(_: str, seconds: float) -> Figures:
        import shmpool

        share, before = shmpool.share, psutil.Process().memory_info().rss
        shared = Reader(data, SAMPLE_SECONDS)
        size = psutil.Process().memory_info().rss - before
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
        began = time.perf_counter()
        share(shared)
        took, peak = time.perf_counter() - began, peak_rss() - before
        items, began = shared.items, time.perf_counter()
        for index in range(9000):
            items[index]
        read_us = 1e6 * (time.perf_counter() - began) / 9000
        plain = Reader(data, SAMPLE_SECONDS)
        ratios = [samples_per_s(shared, seconds) / samples_per_s(plain, seconds) for _ in range(3)]
        return {
            "dataset_mib": size / MIB,
            "converted_mib_per_s": size / MIB / took,
            "peak_ratio": peak / size,
            "read_us": read_us,
            "speed_ratio": statistics.median(ratios),
        }

    return measure


def sources_of(name: str, method: str) -> tuple[str, ...]:
    """Stock cannot send a fork server's worker so many tensors, since each takes a descriptor."""
    return ("share",) if (name, method) == ("tensors", "forkserver") else SOURCES


SOURCES = (STOCK, "gc.freeze", "share")
GROWTH = [
    Workload(
        f"{name}-{method}",
        f"{data.title}, `{method}`",
        [__file__],
        sources_of(name, method),
        data.needs,
    )
    for method in ("fork", "forkserver")
    for name, data in DATA.items()
]
COSTS = [
    Workload(name, data.title, cost_of_sharing(data), ("share",), data.needs)
    for name, data in DATA.items()
]
SUITES = {
    "growth": Suite(GROWTH, rounds=1, sampling=0.5),
    "share": Suite(COSTS, rounds=1, seconds=0.7),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    train(*sys.argv[1:])
