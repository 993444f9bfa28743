"""Datasets that decode JPEG files, which is what most training jobs spend their workers on."""

import io
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fixtures import CAMERAS, made_by, photos, write_huge, write_large

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
SIDE = 224
LARGE = 8 * len(CAMERAS)  # Different crops.


def normalised(pixels: Any) -> torch.Tensor:
    image = torch.from_numpy(pixels).permute(2, 0, 1).contiguous().float() / 255
    return (image - MEAN) / STD


class Small:
    """Decodes, resizes and normalises photos of 640 by 427 pixels, as on ImageNet."""

    def __init__(self) -> None:
        self.files = [path.read_bytes() for path in photos()]

    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> Any:
        photo = Image.open(io.BytesIO(self.files[index % 2]))
        box = index, index, index + 320, index + 320
        pixels = np.array(photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box))
        return normalised(pixels), index % 2


class Large:
    """Each subclass takes a random crop of a camera's photo, and resizes and normalises it."""

    def __init__(self) -> None:
        self.paths = sorted(made_by(write_large).iterdir())

    def __len__(self) -> int:
        return LARGE

    def __getitem__(self, index: int) -> Any:
        number, chance = index % len(self.paths), random.Random(index)
        width, height = CAMERAS[number]
        share = chance.uniform(0.08, 1) ** 0.5  # of each side, as in RandomResizedCrop
        left, top = (int(chance.random() * (1 - share) * side) for side in (width, height))
        box = left, top, left + int(share * width), top + int(share * height)
        return self.load(self.paths[number], *box), number

    def load(self, path: Path, left: int, top: int, right: int, bottom: int) -> torch.Tensor:
        raise NotImplementedError


class ByPillow(Large):
    """The steps of torchvision's ImageFolder and its transforms for Pillow's images."""

    def load(self, path: Path, left: int, top: int, right: int, bottom: int) -> torch.Tensor:
        crop = Image.open(path).convert("RGB").crop((left, top, right, bottom))
        return normalised(np.array(crop.resize((SIDE, SIDE), Image.Resampling.BILINEAR)))


class ByTensors(Large):
    """The steps of torchvision's transforms v2, which start by making a tensor of the image."""

    def load(self, path: Path, left: int, top: int, right: int, bottom: int) -> torch.Tensor:
        image = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)
        crop = image[None, :, top:bottom, left:right]
        small = torch.nn.functional.interpolate(crop, (SIDE, SIDE), mode="bilinear", antialias=True)
        return (small[0].float() / 255 - MEAN) / STD


class Mixed(ByTensors):
    """Small photos, of which one in a hundred is replaced by one of 24 megapixels."""

    def __init__(self) -> None:
        self.paths = [*photos(), made_by(write_huge) / "photo.jpg"]

    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> Any:
        if index == 50:
            return self.load(self.paths[2], 0, 0, 6000, 4000), 2
        return self.load(self.paths[index % 2], 0, 0, 640, 427), index % 2


class ByOpenCv(Large):
    def __init__(self) -> None:
        import cv2

        super().__init__()
        cv2.setNumThreads(0)  # the usual advice for a loader's workers
        self.cv2 = cv2

    def load(self, path: Path, left: int, top: int, right: int, bottom: int) -> torch.Tensor:
        cv2 = self.cv2
        crop = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)[top:bottom, left:right]
        return normalised(cv2.resize(crop, (SIDE, SIDE)))
