"""Seeded datasets of many kinds of part, whose workers report everything that they can see."""

import hashlib
import mmap
import pickle
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from support import unchanged

DTYPES = ["u1", "?", "<i2", ">i4", "<f8", ">f4", "<c8", "S3", "<U2", "M8[s]", ">m8[ms]", "u1,>i4"]
# Bytes, around the sizes at which an array is shared, goes by its file, and is written at once.
SIZES = [0, 24, 4095, 4096, 4100, 40_000, 65_535, 65_536, 70_000, 1 << 20, 1_100_000]
VIEWS = [
    lambda array: array,
    lambda array: array,
    lambda array: array.T,
    lambda array: array.transpose(1, 0, 2),
    lambda array: array[1:],
    lambda array: array[::2],
    lambda array: array[::-1],
    lambda array: array[..., 1:],
    lambda array: array.T[::2],
    lambda array: array.reshape(-1)[3:],
    lambda array: array[:, :1],
    lambda array: np.broadcast_to(array, (2, *array.shape)),
]


class Plain(np.ndarray):
    pass


class Labelled(np.ndarray):
    def __reduce__(self):
        rebuild, arguments, state = super().__reduce__()
        return rebuild, arguments, (state, "kept")

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.label = state[1]


class Refilling:
    """Its pickle is a view of a scratch array, which the next one of these overwrites."""

    def __init__(self, scratch, value, wrap):
        self.scratch, self.value, self.wrap = scratch, value, wrap

    def __reduce__(self):
        self.scratch[:] = self.value
        self.sent = self.wrap(self.scratch[:])  # stock needs a tensor to outlive the pickler
        return unchanged, (self.sent,)


class Offering:
    """It offers a buffer where the protocol allows, and counts on what pickle makes of that."""

    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return tuple, ([protocol, pickle.PickleBuffer(self.data) if protocol >= 5 else self.data],)


def some_array(draw):
    dtype = np.dtype(draw.choice(DTYPES))
    inner = draw.choice([(1, 1), (2, 3), (4, 1), (8, 8)])
    rows = -(-draw.choice(SIZES) // (dtype.itemsize * inner[0] * inner[1]))
    values = np.random.default_rng(draw.getrandbits(32)).integers(0, 100, (rows, *inner))
    return values.astype(dtype)


def view(draw, _):
    array = draw.choice(VIEWS)(some_array(draw))
    if draw.random() < 0.3:
        array.flags.writeable = False
    return array


def subclass(draw, folder):
    array = view(draw, folder)
    kind = draw.choice([Plain, Labelled, np.recarray, np.ma.MaskedArray])
    return array.view(kind)


def overlapping(draw, folder):
    array = draw.choice([view, memmap])(draw, folder)
    return [array, array, array[:], array[len(array) // 2 :]]


def memmap(draw, folder):
    path, values = folder / f"{draw.getrandbits(64)}", some_array(draw)
    offset, mode = draw.choice([0, 1, 128, 5000]), draw.choice(["r", "r", "r", "c", "r+", "bare"])
    path.write_bytes(bytes(offset) + values.tobytes() + b"end")
    if mode == "bare":
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        array = np.frombuffer(mapping, values.dtype, values.size, offset).reshape(values.shape)
    elif values.size:
        array = np.memmap(path, values.dtype, mode, offset, values.shape)
    else:
        return values
    if array.flags.writeable:
        array[-1:] = array[:1]
        array.flags.writeable = draw.random() < 0.5
    if draw.random() < 0.4:
        size = path.stat().st_size
        path.unlink()
        path.write_bytes(bytes(size))
    return draw.choice([unchanged, np.asarray])(draw.choice(VIEWS)(array))


def refilled(draw, _):
    scratch = np.zeros(draw.choice(SIZES[1:]) // 4, np.int32)
    wrap = draw.choice([unchanged, torch.from_numpy])
    return [Refilling(scratch, value, wrap) for value in range(3)]


def tensors(draw, _):
    whole = torch.arange(draw.choice(SIZES) // 8 + 2)
    return [whole, whole[1:], whole[::2], torch.nn.Parameter(whole.float()), whole[:0].clone()]


def records(draw, _):
    size = draw.choice(SIZES)
    objects = np.array([{"n": n} for n in range(size % 1000)])
    return [draw.randbytes(size), bytearray(size), objects, Offering(draw.randbytes(size))]


def long_list(draw, _):
    odd = [
        None,
        True,
        -0.0,
        1 << 70,
        "\ud800",
        (),
        (1, (2,)),
        np.int8(3),
        bytearray(1),
        [1],
        Path(),
    ]
    items = [(f"{n}.jpg", n) if n % 3 else str(n) for n in range(5000)]
    items[draw.randrange(len(items))] = draw.choice(odd)
    return Twice(items)


class Twice:
    def __init__(self, items):
        self.items, self.again = items, {"items": items}

    def __repr__(self):
        return digest(ascii([self.items, self.items is self.again["items"]]).encode())


def table(draw, _):
    import pandas as pd
    import pyarrow as pa

    numbers = np.arange(draw.choice(SIZES[:-2]) // 8) * draw.randrange(99)
    columns = {"n": numbers, "time": numbers.astype("M8[s]"), "text": numbers.astype(str)}
    return draw.choice([pd.DataFrame, pa.table])(columns)[draw.randrange(3) :]


KINDS = [view, view, view, subclass, overlapping, memmap, memmap, refilled, tensors, records]
KINDS += [long_list]


def digest(data):
    return hashlib.sha1(data).hexdigest()


def describe(part):
    """Then it writes to an array, which must show only where it shows on stock."""
    if isinstance(part, list | tuple):
        return [describe(each) for each in part]
    if isinstance(part, torch.Tensor):
        form = part.stride(), part.storage_offset(), part.is_shared()
        return type(part), part.shape, form, digest(part.detach().numpy().tobytes())
    if isinstance(part, bytes | bytearray):
        return type(part), digest(part)
    if not isinstance(part, np.ndarray):
        text = part.to_csv() if hasattr(part, "to_csv") else repr(getattr(part, "to_pydict", int)())
        return type(part), getattr(part, "dtypes", part).__repr__(), digest(text.encode())
    if part.dtype.hasobject:
        return part.tolist()
    flags = [part.flags[name] for name in ("C", "F", "W", "A")]
    strides = [step for step, size in zip(part.strides, part.shape, strict=True) if size > 1]
    seen = type(part), str(part.dtype), part.shape, strides, flags, digest(part.tobytes())
    if part.flags.writeable:
        np.asarray(part)[-1:] = np.full(1, 41 + get_worker_info().id).astype(part.dtype)
    return *seen, getattr(part, "label", None), getattr(part, "filename", None)


class Generated:
    """Each of two workers reports on every part."""

    def __init__(self, seeds, folder, kinds):
        self.parts, self.epoch = [], np.zeros(5000, int)
        for seed in seeds:
            draw = random.Random(seed)
            self.parts.append(draw.choice(kinds)(draw, folder))

    def __len__(self):
        return 2 * len(self.parts)

    def __getitem__(self, index):
        draws = torch.rand(1).item(), np.random.rand(), random.random()
        return describe(self.parts[index // 2]), int(self.epoch[-1]), draws

    def collate(self, report):
        return report, self is get_worker_info().dataset


def reports(seeds, folder, method, kinds=KINDS, make=DataLoader):
    """For each seed, what two workers saw in each of two epochs."""
    folder = Path(folder)
    folder.mkdir()
    dataset = Generated(seeds, folder, kinds)
    options = {"num_workers": 2, "multiprocessing_context": method, "timeout": 120}
    torch.manual_seed(0)
    loader, seen = make(dataset, None, collate_fn=dataset.collate, **options), {}
    for epoch in range(2):
        dataset.epoch[-1] = epoch
        for index, report in enumerate(loader):
            seen.setdefault(seeds[index // 2], []).append(report)
    return seen
