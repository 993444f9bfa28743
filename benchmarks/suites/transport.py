"""Batches whose samples are in memory already, so that only their journey costs."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate, get_worker_info

from measure import isolated
from suite import PAIR, PEERS, Figures, Suite, Workload
from suites import numpy_collates, peers
from suites.loaders import Batches

INTERVAL = 0.004  # Seconds between the batches of sleeping workers, however many there are.


@dataclasses.dataclass(frozen=True)
class Transport(Batches):
    numpy_collate: Callable[[list[Any]], Any] | None = None  # For Grain, if it is not a stack.

    def speed(self, source: str, seconds: float) -> Figures:
        dataset = self.dataset()
        if source in peers.STREAMS:
            stream = peers.STREAMS[source](self, dataset)
        else:
            stream = self.stream(source, dataset)
        arrived = peers.checksums(next(stream))
        figures = self.timed(stream, seconds)
        # Collating any sooner would change the thresholds of malloc, which the workers inherit.
        expected = self.collate([dataset[index] for index in range(self.batch_size)])
        assert arrived == peers.checksums(expected), f"{source} delivered another first batch"
        return figures


def images(dtype: torch.dtype) -> list[Any]:
    return [(torch.randint(256, (3, 224, 224), dtype=dtype), label) for label in range(64)]


def tokens() -> list[Any]:
    keys = ("input_ids", "attention_mask", "labels")
    return [{key: torch.randint(50_000, (512,)) for key in keys} for _ in range(32)]


def detections() -> list[Any]:
    def sample(n: int) -> Any:
        target = {
            "boxes": torch.rand(n, 4),
            "labels": torch.arange(n),
            "area": torch.rand(n),
            "iscrowd": torch.zeros(n, dtype=torch.bool),
            "image_id": torch.tensor([n]),
        }
        return torch.rand(3, 200 + 4 * n, 300 - 3 * n), target

    return [sample(n) for n in range(1, 20)]


def copies(samples: list[Any]) -> list[Any]:
    """New tensors, as a dataset makes them. Stock would share the same ones only once."""
    return [(image.clone(), {k: v.clone() for k, v in target.items()}) for image, target in samples]


def sequences(longest: int) -> list[Any]:
    """More of them than a batch takes, so that the padded length varies."""
    return [torch.rand(longest - 7 * n % (longest // 2), 80) for n in range(0, 470, 10)]


def pad(samples: list[Any]) -> torch.Tensor:
    return pad_sequence(samples, batch_first=True)


def arrays() -> list[Any]:
    return [torch.rand(3, 224, 224).numpy().copy() for _ in range(32)]


def files() -> list[bytes]:
    return [np.random.default_rng(seed).bytes(4_000_000) for seed in range(4)]


def crops() -> list[Any]:
    """Strided views, each of which spans 8 MB of the volume and has 0.13 MB of elements."""
    volume = torch.rand(256, 256, 256)
    return [volume[n : n + 32, 2 * n : 2 * n + 32, 3 * n : 3 * n + 32] for n in range(0, 70, 3)]


FLOATS = Transport("float32", "64x3x224x224 float32", partial(images, torch.float32), 64)
BYTES = Transport("uint8", "64x3x224x224 uint8", partial(images, torch.uint8), 64)
TOKENS = Transport("tokens", "three 32x512 int64", tokens, 32, batches=200)
TENSORS = [
    FLOATS,
    BYTES,
    TOKENS,
    Transport(
        "detection",
        "detection, 96 tensors",
        detections,
        16,
        copies,
        numpy_collate=numpy_collates.copies,
    ),
    Transport(
        "pad15",
        "pad_sequence, 15 MB",
        partial(sequences, 1465),
        32,
        pad,
        numpy_collate=numpy_collates.pad,
    ),
    Transport("numpy", "np.stack, 19 MB", arrays, 32, np.stack),
]
OTHERS = [
    Transport("bytes", "bytes, 16 MB", files, 4, list, numpy_collate=list),
    Transport("crops", "8 views of 32x32x32 in a 67 MB volume", crops, 8, list, numpy_collate=list),
]
FLOOR = Transport("floor", "the floor: one integer", lambda: [1], 1, sum, batches=200)


def collate_on_time(samples: list[Any]) -> Any:
    """Each worker sleeps until its own turn, so that batches come evenly and not in bursts."""
    worker = get_worker_info()
    assert worker is not None
    time.sleep((worker.id * INTERVAL - time.monotonic()) % (worker.num_workers * INTERVAL))
    return default_collate(samples)


def sleepers(source: str, seconds: float) -> Figures:
    def cpu_ms(workers: int) -> float:
        batches = TOKENS.but(collate=collate_on_time, workers=workers, batches=100_000)
        return float(batches.timed(batches.stream(source, batches.dataset()), seconds)["cpu_ms"])

    return {f"cpu_ms_{workers}": isolated(partial(cpu_ms, workers)) for workers in (2, 64)}


def of_size(size: int) -> Workload:
    power = (size.bit_length() - 1) // 10
    name = f"{size >> 10 * power} {('B', 'KiB', 'MiB', 'GiB')[power]}"
    make = partial(torch.ones, (1, size // 4), dtype=torch.uint8)
    batches = min(200, max(6, (1 << 30) // size))
    return Batches(name.replace(" ", ""), f"{name} a batch", make, 4, batches=batches).workload(
        "speed"
    )


def of_tensors(count: int) -> Workload:
    title, batches = f"{count} tensors a batch", min(200, max(6, 2000 // count))
    return Batches(
        f"tensors{count}", title, lambda: [[torch.ones(64)] * count], 4, batches=batches
    ).workload("speed")


def with_workers(count: int) -> Workload:
    title = f"{BYTES.title}, num_workers={count}"
    return BYTES.but(name=f"workers{count}", title=title, workers=count).workload("speed")


SOURCES = (*PAIR, *PEERS[1:], "ring", "num_workers=0")
ROWS = [each.workload("speed", SOURCES, target=1.2) for each in TENSORS + OTHERS]
SCALING = [
    *(of_size(1 << power) for power in (10, 15, 20, 25, 30)),
    *map(of_tensors, (1, 10, 100, 1000)),
    *map(with_workers, (1, 2, 4, 8, 16)),
]
SUITES = {
    "transport": Suite([*ROWS, FLOOR.workload("speed", (*PAIR, "spdl"))]),
    "sleepers": Suite([Workload("tokens", TOKENS.title, sleepers, target=1)]),
    "restarts": Suite([each.but(persistent=False).workload("epochs") for each in TENSORS]),
    "scaling": Suite(SCALING, rounds=1),
    "rss": Suite([FLOATS.but(workers=16, batches=320).workload("footprint")], rounds=1),
}
