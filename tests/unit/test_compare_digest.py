"""What `shmpool compare` takes for the same batch, and what for another."""

import collections
import dataclasses
import datetime
import decimal
import enum
import pathlib
import threading
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image

from _shmpool_boot.compare.digest import digest

Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED BLUE")


@dataclasses.dataclass
class Sample:
    value: object


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    value: object


class Node:
    def __init__(self, value):
        self.value, self.me, self.neighbours = value, self, {self}


class Boxes(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        raise AssertionError


def boxes(value, canvas):
    made = torch.tensor([value]).as_subclass(Boxes)
    made.canvas = canvas
    return made


def nested(value):
    for _ in range(5000):
        value = [value]
    return value


def padded(value):
    array = np.frombuffer(np.random.bytes(32), np.dtype("i1,f8", align=True)).copy()
    array[:] = (1, value)
    return array


MAKERS = {
    "tensor": lambda n: torch.tensor([[0.0, n], [float("nan"), 1]]).T,
    "dtype": lambda n: torch.zeros(2, dtype=[torch.float16, torch.bfloat16][n - 1]),
    "shape": lambda n: torch.zeros(n, 2 // n),
    "no elements": lambda n: torch.zeros(n, 0),
    "conjugate": lambda n: torch.tensor(1j).conj() if n == 1 else torch.tensor(1j),
    "gradient": lambda n: torch.full((2,), n * 1.0, requires_grad=True),
    "requires_grad": lambda n: torch.zeros(2, requires_grad=n == 1),
    "sparse": lambda n: (torch.eye(3) * n).to_sparse(),
    "compressed": lambda n: (torch.eye(3) * n).to_sparse_csr(),
    "jagged": lambda n: torch.nested.nested_tensor([torch.ones(n), torch.ones(3)]),
    "storage": lambda n: torch.tensor([n]).untyped_storage(),
    "subclass": lambda n: boxes(n, 0),
    "subclass's attribute": lambda n: boxes(0, n),
    "array": lambda n: np.array([[np.nan, n], [0, 0]]).T,
    "array's dtype": lambda n: np.zeros(2, ["i4", "f4"][n - 1]),
    "array of objects": lambda n: np.array([{"a": n}, None]),
    "array of dates": lambda n: np.array([n], "datetime64[D]"),
    "mask": lambda n: np.ma.array([1, 2], mask=[0, n - 1]),
    "padded fields": padded,
    "scalars": lambda n: [float("nan"), 10**5000, None, True, "\ud800", b"x", np.float32(n)],
    "signed zero": lambda n: [0.0, -0.0][n - 1],
    "list or tuple": lambda n: [list, tuple][n - 1]([1]),
    "boundaries": lambda n: [["a", "bc"], ["ab", "c"]][n - 1],
    "key": lambda n: {(n, "key"): 0},
    "set": lambda n: {Slotted(0), Node(n), "word"},
    "deque": lambda n: collections.deque([n]),
    "named tuple": lambda n: Pair(0, n),
    "dataclass": lambda n: Sample(torch.tensor(n)),
    "slots": Slotted,
    "namespace": lambda n: types.SimpleNamespace(value=n),
    "user dict": lambda n: collections.UserDict(value=n),
    "enum": Colour,
    "cycle": Node,
    "depth": nested,
    "long list": lambda n: [0] * 5000 + [n],
    "image": lambda n: Image.new("RGB", (4, 4), (0, 0, n)),
    "date": lambda n: datetime.datetime(2020, 1, n, tzinfo=datetime.timezone.utc),
    "decimal": decimal.Decimal,
    "path": lambda n: pathlib.Path(f"/{n}.jpg"),
    "range": range,
    "frame": lambda n: pd.DataFrame({"number": [1.5, n], "word": ["a", "b"]}),
    "table": lambda n: pa.table({"number": [1, n]}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_equal_values_match_and_unequal_ones_do_not(make):
    one, same, other = make(1), make(1), make(2)
    assert digest(one) == digest(same) != digest(other)
    assert digest(one)[1] == []


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.Tensor.numpy])
def test_gaps_and_the_order_of_strides_count_and_the_size_of_a_gap_does_not(convert):
    def of(*strides):
        return str(digest(convert(torch.zeros(1000).as_strided((2, 1, 3, 4), strides))))

    alike = [
        [(12, 12, 4, 1), (12, 99, 4, 1)],
        [(13, 1, 4, 1), (100, 1, 4, 1)],
        [(15, 1, 5, 1), (60, 1, 20, 1)],
        [(16, 1, 5, 1), (100, 1, 20, 1)],
        [(24, 1, 8, 2), (120, 1, 40, 10)],
        [(12, 1, 1, 3)],
        [(1, 1, 2, 6)],
        [(0, 1, 4, 1)],
    ]
    found = [{of(*strides) for strides in group} for group in alike]
    assert all(len(group) == 1 for group in found) and len(set.union(*found)) == len(alike)


def test_order_of_a_set_does_not_count():
    one, other = map(set, [(0, 8), (8, 0)])
    assert list(one) != list(other) and digest(one) == digest(other)


def test_difference_has_a_place_even_beside_a_long_list():
    one, other = (digest({"ids": [0] * 5000, "x": [Sample(n)]})[0] for n in (1, 2))
    assert [place for place in one if one[place] != other[place]] == ['["x"][0].value']
    assert len(one) < 10


@pytest.mark.parametrize("base", [object, dict, list, set, int, Image.Image, np.ndarray])
def test_none_of_the_programs_hooks_runs(base):
    calls = []
    names = "reduce reduce_ex getstate getnewargs getattr iter len repr eq array"
    hooks = {f"__{name}__": lambda *_, name=name: calls.append(name) for name in names.split()}
    kind = type("Hooked", (base,), hooks)
    one, other = (np.zeros(1).view(kind) if base is np.ndarray else kind() for _ in range(2))
    one.value, other.value = 1, 2
    calls.clear()
    assert digest(one) != digest(other) and calls == []


def test_hashed_tensor_can_still_be_resized():
    tensor = torch.zeros(2)
    digest(tensor)
    assert tensor.resize_(1000).shape == (1000,)


def test_type_that_cannot_be_read_is_named():
    assert digest({"lock": threading.Lock(), "x": torch.Generator()})[1] == ["Generator", "lock"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("move", [torch.Tensor.cuda, torch.Tensor.pin_memory])
def test_pinned_and_cuda_tensors_are_read(move):
    one, same, other = (digest(move(torch.full((4, 4), n)).T) for n in (1, 1, 2))
    assert one == same != other and one[1] == []
