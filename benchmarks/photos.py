"""Datasets that decode JPEG files, which is what most training jobs spend their workers on."""

import importlib.util
import io
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import files

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
SIDE = 224
# From 4 to 12 megapixels. Their number is odd, so that each worker meets all of them.
CAMERAS = (
    (4000, 3000),
    (2448, 1632),
    (3264, 2448),
    (1944, 2592),
    (3648, 2736),
    (3008, 2000),
    (3024, 4032),
)
LARGE = 8 * len(CAMERAS)  # different crops


def originals() -> list[Path]:
    """Scikit-learn's two photos. Importing it would add a second to each measurement."""
    package = importlib.util.find_spec("sklearn")
    assert package is not None and package.origin is not None
    folder = Path(package.origin).parent / "datasets/images"
    return [folder / "china.jpg", folder / "flower.jpg"]


def write_large(folder: Path) -> None:
    """Enlarged and then tiled, which leaves about as many bytes for each pixel as a camera does."""
    for number, (width, height) in enumerate(CAMERAS):
        tile = np.array(Image.open(originals()[number % 2]).resize((1280, 854)))
        pixels = np.pad(tile, [(0, height - 854), (0, width - 1280), (0, 0)], "symmetric")
        Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=92)


def normalised(pixels: Any) -> torch.Tensor:
    image = torch.from_numpy(pixels).permute(2, 0, 1).contiguous().float() / 255
    return (image - MEAN) / STD


class Small:
    """Decodes, resizes and normalises photos of 640 by 427 pixels, as on ImageNet."""

    def __init__(self) -> None:
        self.files = [path.read_bytes() for path in originals()]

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
        self.paths = sorted(files.made_by(write_large).iterdir())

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
