"""The files that datasets read. Each is written once, and kept under build/.

`python benchmarks/fixtures.py` writes them all ahead of a run.
"""

import importlib.util
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from measure import isolated

FOLDER = Path(__file__).resolve().parent.parent / "build" / "benchmark-data"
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


def made_by(write: Callable[[Path], None]) -> Path:
    """Return the folder that `write` has filled, in a fork that leaves this heap as it is."""
    folder = FOLDER / write.__name__.removeprefix("write_")
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        isolated(lambda: write(unfinished))
        unfinished.rename(folder)
    return folder


def photos() -> list[Path]:
    """Scikit-learn's two photos. Importing it would add a second to each measurement."""
    package = importlib.util.find_spec("sklearn")
    assert package is not None and package.origin is not None
    folder = Path(package.origin).parent / "datasets/images"
    return [folder / "china.jpg", folder / "flower.jpg"]


def enlarge(photo: Path, width: int, height: int, path: Path) -> None:
    """Enlarged and then tiled, which leaves about as many bytes for each pixel as a camera does."""
    from PIL import Image

    tile = np.array(Image.open(photo).resize((1280, 854)))
    pixels = np.pad(tile, [(0, height - 854), (0, width - 1280), (0, 0)], "symmetric")
    Image.fromarray(pixels).save(path, quality=92)


def write_large(folder: Path) -> None:
    for number, size in enumerate(CAMERAS):
        enlarge(photos()[number % 2], *size, folder / f"{number}.jpg")


def write_huge(folder: Path) -> None:
    enlarge(photos()[0], 6000, 4000, folder / "photo.jpg")


def write_text(folder: Path) -> None:
    import datasets

    chance = np.random.default_rng(0)
    texts = [chance.integers(30_000, size=chance.integers(20, 256)) for _ in range(4000)]
    rows = {"input_ids": texts, "label": np.arange(len(texts)) % 10}
    datasets.Dataset.from_dict(rows).save_to_disk(folder)


def write_rows(folder: Path) -> None:
    import h5py

    rows = np.random.default_rng(0).random((8000, 1024), np.float32)
    np.save(folder / "rows.npy", rows)
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("rows", data=rows, chunks=(16, 1024))


def write_video(folder: Path) -> None:
    import av
    from PIL import Image

    pixels = np.array(Image.open(photos()[0]).resize((1400, 720)))
    with av.open(folder / "video.mp4", "w") as file:
        video = file.add_stream("mpeg4", 25, width=1280, height=720, bit_rate=4_000_000)
        for left in range(16):
            frame = np.ascontiguousarray(pixels[:, 4 * left : 4 * left + 1280])
            file.mux(video.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(video.encode())


def write_coco(folder: Path) -> None:
    """100,000 annotations of 24 points, seven for each image as in COCO, and one tiny picture."""
    from PIL import Image

    Image.new("RGB", (16, 16)).save(folder / "image.jpg")
    points = np.random.default_rng(0).uniform(0, 640, (100_000, 52)).round(2).tolist()
    annotations = [
        {"id": number, "image_id": number // 7, "category_id": number % 80, "iscrowd": 0}
        | {"area": each[2] * each[3], "bbox": each[:4], "segmentation": [each[4:]]}
        for number, each in enumerate(points)
    ]
    image = {"file_name": "image.jpg", "width": 16, "height": 16}
    content = {
        "images": [{"id": number} | image for number in range(len(annotations) // 7 + 1)],
        "annotations": annotations,
        "categories": [{"id": number, "name": f"class {number}"} for number in range(80)],
    }
    (folder / "annotations.json").write_text(json.dumps(content))


if __name__ == "__main__":
    for each in (write_large, write_huge, write_text, write_rows, write_video, write_coco):
        print(made_by(each))
