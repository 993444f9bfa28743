"""The batches that are measured. Samples are in memory already, so only their journey costs."""

import dataclasses
import functools
import importlib.resources
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import shmpool
from shmpool._errors import amount


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    make_samples: Callable[[], Any]
    batch_size: int
    collate: Callable[[list[Any]], Any] = default_collate
    batches: int = 50  # in an epoch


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


def pad_in_place(samples: list[Any]) -> torch.Tensor:
    batch = shmpool.empty((len(samples), max(map(len, samples)), 80))
    for row, sample in zip(batch, samples, strict=True):
        row[: len(sample)] = sample
        row[len(sample) :] = 0
    return batch


def arrays() -> list[Any]:
    return [torch.rand(3, 224, 224).numpy().copy() for _ in range(32)]


HEADLINE = {
    "float32": Workload("64x3x224x224 float32", lambda: images(torch.float32), 64),
    "uint8": Workload("64x3x224x224 uint8", lambda: images(torch.uint8), 64),
    "tokens": Workload("three 32x512 int64", tokens, 32, batches=200),
    "detection": Workload("detection, 96 tensors", detections, 16, copies),
    "pad15": Workload("pad_sequence, 15 MB", lambda: sequences(1465), 32, pad),
    "numpy": Workload("np.stack, 19 MB", arrays, 32, np.stack),
    "pad45": Workload("pad_sequence, 45 MB", lambda: sequences(4400), 32, pad),
    "empty45": Workload("shmpool.empty, 45 MB", lambda: sequences(4400), 32, pad_in_place),
}


def of_size(size: int) -> Workload:
    batches = min(200, max(6, (1 << 30) // size))
    make = functools.partial(torch.ones, (1, size // 4), dtype=torch.uint8)
    return Workload(f"{amount(size)} a batch", make, 4, batches=batches)


def of_tensors(count: int) -> Workload:
    batches = min(200, max(6, 2000 // count))
    return Workload(
        f"{count} tensors a batch", lambda: [[torch.ones(64)] * count], 4, batches=batches
    )


class Photos:
    """Decodes, crops and normalises scikit-learn's two photos, as an ImageNet pipeline does."""

    def __init__(self) -> None:
        folder = importlib.resources.files("sklearn.datasets.images")
        self.files = [(folder / name).read_bytes() for name in ("china.jpg", "flower.jpg")]

    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> Any:
        photo = Image.open(io.BytesIO(self.files[index % 2]))
        crop = photo.resize(
            (224, 224), Image.Resampling.BILINEAR, (index, index, index + 320, index + 320)
        )
        return torch.from_numpy(np.array(crop)).permute(2, 0, 1).contiguous().div(255).sub_(
            0.5
        ), index % 2


JPEG = Workload("64 JPEGs of 640x427 to float32", Photos, 64, batches=20)
