"""Whatever stock torch carries arrives the same."""

import collections
import dataclasses
import io
import pickle

import numpy as np
import pytest
import torch

import shmpool
from support import MIB, churn, items, pattern

pytestmark = [pytest.mark.usefixtures("pool"), pytest.mark.filterwarnings("ignore::UserWarning")]


def sent(value):
    [received] = items(lambda _: value)
    churn()
    return received


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Record:
    image: torch.Tensor
    notes: dict


Pair = collections.namedtuple("Pair", "left right")


def test_every_dtype():
    raw = torch.arange(64, dtype=torch.uint8) % 2
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    tensors = [
        raw.clone().view(dtype)
        for dtype in dtypes
        if "qint" not in str(dtype) and "quint" not in str(dtype)
    ]
    for before, after in zip(tensors, sent(tensors), strict=True):
        assert after.dtype == before.dtype and torch.equal(after.view(torch.uint8), raw)


def grid():
    return torch.arange(120.0).reshape(2, 3, 4, 5)


SHAPES = {
    "0-d": lambda: torch.tensor(3.5),
    "0-d view": lambda: grid()[1, 2, 3, 4],
    "empty": lambda: torch.empty(0, 3),
    "empty view": lambda: grid()[:, 1:1],
    "transposed": lambda: grid().transpose(0, 3),
    "channels last": lambda: grid().contiguous(memory_format=torch.channels_last),
    "stepped": lambda: grid()[1:, :, ::2, 1::3],
    "expanded": lambda: torch.arange(3).expand(1000, 3),
    "overlapping": lambda: torch.arange(10).unfold(0, 4, 1),
    "unaligned": lambda: torch.arange(200, dtype=torch.uint8)[67:131],
    "conjugate": lambda: torch.tensor([1 + 2j]).conj(),
    "negated": lambda: torch.tensor([1 + 2j]).conj().imag,
    "from numpy": lambda: torch.from_numpy(np.arange(12).reshape(3, 4)[:, 1:]),
    "needs grad": lambda: grid().requires_grad_(),
    "parameter": lambda: torch.nn.Parameter(grid()),
    "frozen parameter": lambda: torch.nn.Parameter(torch.arange(3), requires_grad=False),
    "subclass": lambda: grid()[1].as_subclass(Tagged),
    "subclass that needs grad": lambda: grid().as_subclass(Tagged).requires_grad_(),
}


@pytest.mark.parametrize("name", SHAPES)
def test_dense_tensor(name):
    before = SHAPES[name]()
    after = sent(before)
    assert type(after) is type(before) and torch.equal(after, before)
    assert (after.dtype, after.requires_grad) == (before.dtype, before.requires_grad)
    assert after.is_leaf == pickle.loads(pickle.dumps(before)).is_leaf
    assert after.stride() == before.stride() or before.is_neg()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_tensor(layout):
    dense = torch.eye(5) * torch.arange(5)
    after = sent(dense.to_sparse(layout=layout))
    assert after.layout == layout and torch.equal(after.to_dense(), dense)


def test_quantized_tensors():
    scales, zeros = torch.tensor([0.5, 1.0]), torch.tensor([1, 2])
    before = [
        torch.quantize_per_tensor(grid(), 0.5, 3, torch.quint8)[1],
        torch.quantize_per_channel(grid(), scales, zeros, 0, torch.qint8),
    ]
    for expected, after in zip(before, sent(before), strict=True):
        assert after.qscheme() == expected.qscheme()
        assert torch.equal(after.dequantize(), expected.dequantize())


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensor(layout):
    rows = [torch.arange(3.0), torch.arange(5.0)]
    after = sent(torch.nested.nested_tensor(rows, layout=layout))
    assert all(map(torch.equal, after.unbind(), rows))


def test_meta_tensor_and_raw_storages():
    tensor = pattern(3)
    meta, storage, alias, nothing = sent(
        (
            torch.empty(3, device="meta"),
            tensor.untyped_storage(),
            tensor[5:],
            torch.UntypedStorage(),
        )
    )
    assert meta.is_meta and nothing.nbytes() == 0 and alias.untyped_storage() is storage
    assert storage.tolist() == tensor.untyped_storage().tolist()


def test_user_objects_keep_their_types_attributes_and_identities():
    image, tagged = pattern(1), pattern(2).as_subclass(Tagged)
    tagged.origin = {"mask": pattern(3)}
    text = ["word"] * 3 + [str(n) for n in range(100_000)]
    record, pair, words = sent((Record(image, {"same": image}), Pair(tagged, None), text))
    assert record.image is record.notes["same"] and torch.equal(record.image, image)
    assert type(pair.left) is Tagged and torch.equal(pair.left.origin["mask"], pattern(3))
    assert words == text


def test_overlapping_views_still_alias_and_others_do_not():
    base = torch.zeros(1000, dtype=torch.int32)
    a, b, c, raw, apart = sent(
        (
            base[100:200],
            base[150:300],
            base[299:310],
            base[160:162].view(torch.uint8),
            base[310:320],
        )
    )
    b.fill_(0x01010101)
    assert [int(t.count_nonzero()) for t in (a, c, raw, apart)] == [50, 1, 8, 0]


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
def test_rows_of_a_200_mb_tensor_cost_only_those_rows(kind):
    base = torch.arange(50_000_000, dtype=torch.int32).reshape(50_000, 1000).as_subclass(kind)
    order = torch.randperm(50_000)[:64].tolist()
    one, many = items(lambda index: [base[i] for i in order] if index else base[777], 2)
    assert torch.equal(one, base[777]) and torch.equal(torch.stack(many), base[order])
    assert 65 * 4000 <= shmpool.stats().used_bytes <= 65 * (4000 + 64)
    assert shmpool.stats().reserved_bytes == 4 * MIB


def test_tensor_on_a_mapped_file(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(100)))
    mapped = torch.from_file(str(tmp_path / "data"), shared=True, size=100, dtype=torch.uint8)
    assert sent(mapped[10:20]).tolist() == list(range(10, 20))


def test_batch_of_several_dtypes_can_be_saved():
    file = io.BytesIO()
    torch.save(sent([torch.ones(3), torch.arange(3)]), file)
    file.seek(0)
    assert [t.tolist() for t in torch.load(file, weights_only=True)] == [[1, 1, 1], [0, 1, 2]]
