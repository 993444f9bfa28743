"""How a job's memory grows while eight forked workers read a dataset of many Python objects.

A worker reads a whole record, and then sleeps for the sample's time, so that eight workers fit
two cores. Epochs are shuffled. A job reads as many samples as would take `--seconds` if they only
slept, and an epoch is cut short at half of them, so that there are at least two.
"""

import gc
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

import fixtures
from measure import MIB, Memory, announce
from suite import PAIR, Suite, Workload

WORKERS, BATCH_SIZE = 8, 64


def records() -> Iterator[dict[str, Any]]:
    for number in range(51_000):
        objects = [
            {
                "category": (number + each) % 80,
                "area": number / 3,
                "box": [number / side for side in range(1, 5)],
                "points": [number / point for point in range(1, 17)],
            }
            for each in range(5)
        ]
        yield {"id": number, "file_name": f"images/train/{number:012}.jpg", "objects": objects}


def records_by_id() -> dict[int, Any]:
    return {record["id"]: record for record in records()}


def read_record(record: Any) -> float:
    sums = (each["area"] + sum(each["box"]) + sum(each["points"]) for each in record["objects"])
    return sum(sums, float(len(record["file_name"])))


def paths() -> Iterator[str]:
    return (
        f"/data/imagenet/train/n{n % 1000:08}/n{n % 1000:08}_{n:09}.JPEG" for n in range(1_500_000)
    )


def captions() -> Iterator[tuple[str, str]]:
    for number in range(600_000):
        yield f"images/train/{number:012}.jpg", f"photo {number} of a thing in a place " * 4


class Rows:
    """A frame, read a row at a time. Its columns hold Python's strings, as pandas 2 makes them."""

    def __init__(self) -> None:
        import pandas as pd

        self.frame = pd.DataFrame(captions(), columns=["path", "caption"], dtype=object)

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, index: int) -> tuple[str, str]:
        return self.frame.at[index, "path"], self.frame.at[index, "caption"]


def coco() -> Any:
    from torchvision.datasets import CocoDetection

    folder = fixtures.made_by(fixtures.write_coco)
    return CocoDetection(str(folder), str(folder / "annotations.json"))


def coco_items() -> Iterator[Any]:
    """What a user who rewrites the dataset keeps: each image's path and its annotations."""
    dataset = coco()
    for image in dataset.ids:
        path = f"{dataset.root}/{dataset.coco.imgs[image]['file_name']}"
        yield path, dataset.coco.imgToAnns[image]


def read_coco(sample: Any) -> float:
    from PIL import Image

    image, annotations = sample
    image = Image.open(image).convert("RGB") if isinstance(image, str) else image
    sums = (sum(each["bbox"]) + sum(each["segmentation"][0]) for each in annotations)
    return sum(sums, float(image.width))


class Data(NamedTuple):
    title: str
    build: Callable[[], Any]
    items: Callable[[], Iterable[Any]]  # The same, for a SharedList.
    read: Callable[[Any], float]
    sleep: float = 0.001
    needs: tuple[str, ...] = ()


DATA = {
    "records": Data("nested records in a dict by id", records_by_id, records, read_record),
    "paths": Data("a list of 1.5 million paths", lambda: list(paths()), paths, len, 0.0005),
    "frame": Data(
        "a frame with object columns",
        Rows,
        captions,
        lambda row: len("".join(row)),
        needs=("pandas",),
    ),
    "coco": Data(
        "`CocoDetection`",
        coco,
        coco_items,
        read_coco,
        0.0025,  # Its picture is tiny, and decoding one of COCO's size takes this long.
        ("torchvision", "pycocotools.coco"),
    ),
}


class Slow(Dataset[float]):
    def __init__(self, items: Any, data: Data) -> None:
        self.items, self.data = items, data

    def __getitem__(self, index: int) -> float:
        time.sleep(self.data.sleep)
        return self.data.read(self.items[index])


def train(name: str, source: str, seconds: str) -> None:
    data = DATA[name.removesuffix("-new")]
    for module in data.needs:  # A library's own memory is no part of the dataset's.
        __import__(module)
    memory = Memory()
    before = memory.root.memory_info().rss
    gc.disable()  # Collections would double the time that building takes.
    if source == "SharedList":
        import shmpool

        items = shmpool.SharedList(data.items())
    else:
        items = data.build()
    gc.collect()
    gc.enable()
    if source == "gc.freeze":
        gc.freeze()
    total = max(2, int(float(seconds) * WORKERS / data.sleep))
    epochs = max(2, round(total / len(items)))
    loader = DataLoader(
        Slow(items, data),
        BATCH_SIZE,
        sampler=RandomSampler(items, num_samples=min(len(items), total // epochs)),
        num_workers=WORKERS,
        persistent_workers=not name.endswith("-new"),
        multiprocessing_context="fork",
    )
    size = (memory.root.memory_info().rss - before) / MIB
    ended_before = sum(memory.root.cpu_times()[2:4])
    base, began = memory.sample(), time.monotonic()
    samples = sum(len(batch) for _ in range(epochs) for batch in loader)
    took = time.monotonic() - began
    running = sum(sum(each.cpu_times()[:2]) for each in memory.root.children())
    ended = sum(memory.root.cpu_times()[2:4]) - ended_before
    figures = {"per_s": samples / took, "worker_cpu_us": 1e6 * (running + ended) / samples}
    announce(began=began, seconds=took, base_mib=base, dataset_mib=size, **figures)
    del loader
    os._exit(0)  # Freeing the dataset would only keep the next case waiting.


SOURCES = (*PAIR, "gc.freeze", "SharedList")
WORKLOADS = [
    Workload(name + suffix, f"{data.title}, {kind} workers", [__file__], SOURCES, data.needs)
    for name, data in DATA.items()
    for suffix, kind in (("", "persistent"), ("-new", "new"))
]
SUITES = {"growth": Suite(WORKLOADS, rounds=1, seconds=25, sampling=1)}

if __name__ == "__main__":
    torch.manual_seed(0)
    train(*sys.argv[1:])
