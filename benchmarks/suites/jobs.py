"""Ordinary jobs that have little to gain, where any cost of shmpool shows.

They are plain PyTorch, with two workers and otherwise DataLoader's defaults, so each epoch has new
workers. Each runs in a new interpreter, and is timed from its first `iter` to the process's end.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import fixtures
from measure import announce, wait_for_turn
from suite import Suite, Workload
from suites import growth, photos

Job = Callable[[], Iterable[Any]]  # It prepares, and the timed part is to iterate over its result.
JOBS: dict[str, Job] = {}
WORKLOADS: list[Workload] = []
# The module behind `torchrun`. It would look for ended ranks only ten times a second.
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TWO_RANKS = [*TORCHRUN, "--nproc-per-node=2", "--monitor-interval=0.01"]


def job(title: str, *launcher: str) -> Callable[[Job], None]:
    def add(prepare: Job) -> None:
        JOBS[prepare.__name__] = prepare
        WORKLOADS.append(Workload(prepare.__name__, title, [*launcher, __file__], target=0.97))

    return add


class Made(torch.utils.data.Dataset[Any]):
    def __init__(self, make: Callable[[int], Any], length: int) -> None:
        self.make, self.length = make, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.make(index)


def epochs(count: int, dataset: Any, batch_size: int | None, **options: Any) -> Iterator[Any]:
    loader = DataLoader(dataset, batch_size, num_workers=2, **options)
    for _ in range(count):
        yield from loader


def trained(model: nn.Module, batches: Iterable[Any]) -> Iterator[None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    return map(step, batches)


def convolutions(width: int) -> nn.Module:
    layers = [nn.Conv2d(3, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def perceptron(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 10))


def labelled(count: int, *shape: int) -> TensorDataset:
    return TensorDataset(torch.rand(count, *shape), torch.arange(count) % 10)


@job("a training step that dominates")
def step() -> Iterable[Any]:
    return trained(convolutions(48), epochs(2, labelled(768, 3, 32, 32), 64, shuffle=True))


@job("tokenized text from HF `datasets`")
def text() -> Iterable[Any]:
    import datasets

    def pad(rows: list[Any]) -> Any:
        ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        return ids, torch.stack([row["label"] for row in rows])

    dataset = datasets.load_from_disk(fixtures.made_by(fixtures.write_text)).with_format("torch")
    model = nn.Sequential(nn.EmbeddingBag(30_000, 16), nn.Linear(16, 10))
    return trained(model, epochs(2, dataset, 32, shuffle=True, collate_fn=pad))


@job("30 epochs of 4 batches")
def short() -> Iterable[Any]:
    return trained(perceptron(784), epochs(30, labelled(256, 28, 28), 64, shuffle=True))


@job("rows of an HDF5 file")
def hdf5() -> Iterable[Any]:
    import h5py

    rows = h5py.File(fixtures.made_by(fixtures.write_rows) / "rows.h5")["rows"]
    dataset = Made(lambda index: (rows[index], index % 10), len(rows))
    return trained(perceptron(1024), epochs(3, dataset, 64, shuffle=True))


@job("rows of a memmap")
def memmap() -> Iterable[Any]:
    rows = np.load(fixtures.made_by(fixtures.write_rows) / "rows.npy", mmap_mode="r")
    dataset = Made(lambda index: (np.array(rows[index]), index % 10), len(rows))
    return trained(perceptron(1024), epochs(3, dataset, 64, shuffle=True))


@job("a trainer that holds 3 GB")
def large() -> Iterable[Any]:
    images = np.ones((2 << 30) // 3072 * 3072, np.uint8).reshape(-1, 3, 32, 32)
    # What parsing leaves behind: many objects, with gaps between them.
    notes = [{"id": number, "mask": bytes(5000)} for number in range(200_000)][::2]

    def sample(index: int) -> Any:
        return torch.from_numpy(images[97 * index]) / 255, notes[index]["id"] % 10

    return trained(convolutions(8), epochs(3, Made(sample, 1024), 64, shuffle=True))


@job("two ranks under `torchrun`", *TWO_RANKS)
def ranks() -> Iterable[Any]:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(convolutions(16))
    dataset = labelled(2048, 3, 32, 32)
    steps = trained(model, epochs(3, dataset, 64, sampler=DistributedSampler(dataset)))

    def then_leave() -> Iterator[None]:
        yield from steps
        torch.distributed.destroy_process_group()

    return then_leave()


@job("one epoch of 4 batches")
def once() -> Iterable[Any]:
    return epochs(1, labelled(256, 28, 28), 64)


@job("a new iterator for each batch")
def peek() -> Iterable[Any]:
    dataset = labelled(2048, 3, 32, 32)
    return (next(epochs(1, dataset, 64, shuffle=True)) for _ in range(20))


@job("batches of strings, with no tensor")
def strings() -> Iterable[Any]:
    return epochs(2, [f"sentence {number} " * 10 for number in range(32_000)], 16, shuffle=True)


class Events(IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return ({"user": number, "score": number / 7} for number in range(3000))


@job("a stream of small dicts, not batched")
def stream() -> Iterable[Any]:
    return epochs(1, Events(), None)


@job("slices of a data frame")
def frames() -> Iterable[Any]:
    import pandas as pd

    frame = pd.DataFrame({f"column {n}": np.arange(200_000) * (n + 0.5) for n in range(20)})
    dataset = Made(lambda index: frame.iloc[200 * index : 200 * index + 200], 1000)
    return epochs(2, dataset, None)


@job("small NumPy arrays, not collated")
def arrays() -> Iterable[Any]:
    dataset = Made(lambda index: {"box": np.full((5, 4), index), "id": np.int64(index)}, 32_000)
    return epochs(1, dataset, 32, collate_fn=list)


@job("Pillow's images, not collated")
def images() -> Iterable[Any]:
    paths = fixtures.photos()
    dataset = Made(lambda index: Image.open(paths[index % 2]).convert("RGB"), 400)
    return epochs(1, dataset, 8, collate_fn=list)


@job("large JPEGs, decoded on threads")
def threads() -> Iterable[Any]:
    large = photos.ByTensors()

    def batch(number: int) -> Any:
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(large.__getitem__, range(4 * number, 4 * number + 4)))

    return epochs(1, Made(batch, 8), None)


@job("video through PyAV")
def pyav() -> Iterable[Any]:
    import av

    path = fixtures.made_by(fixtures.write_video) / "video.mp4"

    def clip(_: int) -> Any:
        with av.open(path) as file:
            frames = [each.to_ndarray(format="rgb24") for each in file.decode(video=0)]
        return np.stack(frames)[::2, ::8, ::8].copy()

    return epochs(2, Made(clip, 24), 4)


@job("a cache that each worker fills")
def cache() -> Iterable[Any]:
    kept: dict[int, Any] = {}

    def sample(index: int) -> Any:
        kept[index] = np.full(1 << 18, index, np.int32), b"x" * (1 << 18)
        return kept[index][0][:16].copy()

    return epochs(2, Made(sample, 1200), 32)


@job("large scratch arrays that stay mostly zero")
def sparse() -> Iterable[Any]:
    def sample(index: int) -> Any:
        counts = np.zeros(3_000_000 if index % 2 else 30_000_000)
        counts[index] = 1
        return counts[:4000].copy()

    return epochs(1, Made(sample, 2000), 16)


@job("300 MiB of records that cost nothing to read")
def records() -> Iterable[Any]:
    by_id = dict(
        zip(range(51_000), (*growth.records().values(), *growth.records().values()), strict=False)
    )
    dataset = Made(lambda index: growth.read_record(by_id[index]), len(by_id))
    return epochs(3, dataset, 64, shuffle=True)


SUITES = {"jobs": Suite(WORKLOADS, prepare_together=True)}

if __name__ == "__main__":
    torch.multiprocessing.set_start_method("fork")
    torch.manual_seed(0)
    work = JOBS[sys.argv[1]]()
    wait_for_turn()
    announce(began=time.monotonic())
    for _ in work:
        pass
