"""The batches that are measured. Samples are in memory already, so only their journey costs."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import shmpool


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str  # for --workloads
    title: str
    make_samples: Callable[[], Any]
    batch_size: int
    collate: Callable[[list[Any]], Any] = default_collate
    batches: int = 50  # in an epoch
    cycle: int = 1  # batches after which the work repeats, if some take much longer than others


class Repeated(torch.utils.data.Dataset[Any]):
    def __init__(self, samples: Sequence[Any], length: int) -> None:
        self.samples, self.length = samples, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.samples[index % len(self.samples)]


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


def pad_in_place(empty: Callable[..., torch.Tensor], samples: list[Any]) -> torch.Tensor:
    batch = empty((len(samples), max(map(len, samples)), 80))
    for row, sample in zip(batch, samples, strict=True):
        row[: len(sample)] = sample
        row[len(sample) :] = 0
    return batch


def arrays() -> list[Any]:
    return [torch.rand(3, 224, 224).numpy().copy() for _ in range(32)]


def files() -> list[bytes]:
    return [np.random.default_rng(seed).bytes(4_000_000) for seed in range(4)]


def crops() -> list[Any]:
    """Strided views, each of which spans 8 MB of the volume and has 0.13 MB of elements."""
    volume = torch.rand(256, 256, 256)
    return [volume[n : n + 32, 2 * n : 2 * n + 32, 3 * n : 3 * n + 32] for n in range(0, 70, 3)]


TRANSPORT = {
    workload.name: workload
    for workload in (
        Workload("float32", "64x3x224x224 float32", partial(images, torch.float32), 64),
        Workload("uint8", "64x3x224x224 uint8", partial(images, torch.uint8), 64),
        Workload("tokens", "three 32x512 int64", tokens, 32, batches=200),
        Workload("detection", "detection, 96 tensors", detections, 16, copies),
        Workload("pad15", "pad_sequence, 15 MB", partial(sequences, 1465), 32, pad),
        Workload("numpy", "np.stack, 19 MB", arrays, 32, np.stack),
        Workload("pad45", "pad_sequence, 45 MB", partial(sequences, 4400), 32, pad),
        *(
            Workload(name, title, partial(sequences, 4400), 32, partial(pad_in_place, empty))
            for name, title, empty in [
                ("filled45", "padding into torch.empty, 45 MB", torch.empty),
                ("empty45", "padding into shmpool.empty, 45 MB", shmpool.empty),
            ]
        ),
        Workload("bytes", "bytes, 16 MB", files, 4, list),
        Workload("crops", "8 views of 32x32x32 in a 67 MB volume", crops, 8, list),
    )
}


def of_size(size: int) -> Workload:
    power = (size.bit_length() - 1) // 10
    title = f"{size >> 10 * power} {('B', 'KiB', 'MiB', 'GiB')[power]} a batch"
    make = partial(torch.ones, (1, size // 4), dtype=torch.uint8)
    return Workload("sizes", title, make, 4, batches=min(200, max(6, (1 << 30) // size)))


def small_tensors(count: int) -> list[Any]:
    return [[torch.ones(64)] * count]


def of_tensors(count: int) -> Workload:
    make, batches = partial(small_tensors, count), min(200, max(6, 2000 // count))
    return Workload("counts", f"{count} tensors a batch", make, 4, batches=batches)
