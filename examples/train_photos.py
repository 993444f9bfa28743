"""Train a small CNN on a folder of JPEG photos. Plain PyTorch, but for one line of figures.

    SHMPOOL=1 python examples/train_photos.py [FOLDER]

FOLDER has a subfolder of JPEG files for each class. Without it, the script uses crops of the two
photos that scikit-learn ships (china.jpg by danielbuechele and flower.jpg by vultilion, CC BY 2.0).
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

import shmpool


class Photos(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, folder: Path) -> None:
        self.files = sorted(f for f in folder.glob("*/*") if f.suffix.lower() in (".jpg", ".jpeg"))
        self.classes = sorted({file.parent.name for file in self.files})

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        file = self.files[index]
        with Image.open(file) as photo:
            pixels = np.array(photo.convert("RGB").resize((224, 224)))
        image = torch.from_numpy(pixels).permute(2, 0, 1) / 255 - 0.5
        return image, self.classes.index(file.parent.name)


def write_crops(folder: Path, count: int = 256) -> None:
    from sklearn.datasets import load_sample_image

    chance = random.Random(0)
    for name in ("china", "flower"):
        photo = Image.fromarray(load_sample_image(f"{name}.jpg"))
        (folder / name).mkdir()
        for number in range(count):
            x, y = chance.randrange(photo.width - 256), chance.randrange(photo.height - 256)
            photo.crop((x, y, x + 256, y + 256)).save(folder / name / f"{number}.jpg")


def train(photos: Photos, epochs: int) -> None:
    torch.manual_seed(0)
    loader = DataLoader(photos, batch_size=64, shuffle=True, num_workers=2)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 5, stride=4),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, len(photos.classes)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(epochs):
        began, losses = time.perf_counter(), []
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.8f} in {time.perf_counter() - began:.1f} s")
        # It is None while the pool is off. dataclasses.asdict(report) suits TensorBoard or W&B.
        if report := shmpool.epoch_report(loader):
            print(f"  waited {report.waited_seconds:.1f} s for {report.batches} batches")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small CNN on JPEG photos.")
    parser.add_argument("folder", nargs="?", type=Path, help="has a subfolder for each class")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.folder is None:
            write_crops(Path(scratch))
        photos = Photos(arguments.folder or Path(scratch))
        if not photos.files:
            parser.error(f"found no JPEG files like {arguments.folder}/CLASS/photo.jpg")
        train(photos, arguments.epochs)


if __name__ == "__main__":
    main()
