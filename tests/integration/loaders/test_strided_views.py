"""A view that is mostly gaps costs about its elements, and still aliases what it overlaps."""

import math
import random

import numpy as np
import pytest
import torch

import shmpool
from forked import shared_bytes
from support import MIB, churn, items, pattern

pytestmark = pytest.mark.usefixtures("pool")


def table(index=0, side=1000):
    return pattern(index, 4 * side * side).view(side, side)


GAPPY = {
    "column": lambda base, index: base[:, index],
    "two_columns": lambda base, index: (base[:, index], base[:, index + 500]),
    "same_column_twice": lambda base, index: (base[:, index], base[:, index]),
    "column_and_row": lambda base, index: (base[:, index], base[index]),
    "diagonal": lambda base, index: base.diagonal(index),
    "grid": lambda base, index: base[index % 20 :: 20, ::20],
    "expanded_column": lambda base, index: base[:, index, None].expand(1000, 1000),
}


def same(got, expected):
    if isinstance(expected, torch.Tensor):
        return got.dtype == expected.dtype and torch.equal(got, expected)
    return all(same(*pair) for pair in zip(got, expected, strict=True))


@pytest.mark.parametrize("view", GAPPY)
def test_kept_views_of_one_table_cost_at_most_twice_the_table(view):
    base, before = table(), shared_bytes()
    kept = list(items(lambda index: GAPPY[view](base, index), 40))
    assert shared_bytes() - before <= 2 * base.nbytes
    assert same(kept, [GAPPY[view](base, index) for index in range(40)])


def aliasing(view):
    """Which operations return the view's own memory, which copy it, and which fail."""
    operations = [
        torch.Tensor.contiguous,
        lambda each: torch.from_numpy(np.ascontiguousarray(each.numpy())),
        lambda each: each.reshape(-1),
        lambda each: each.view(-1),
        *(lambda each, at=at: each.flatten(at, at + 1) for at in range(view.dim() - 1)),
        *(lambda each, to=to: each.view(to) for to in (torch.uint8, torch.int64, torch.cdouble)),
        lambda each: each.contiguous(memory_format=torch.channels_last),
        lambda each: each.permute(*reversed(range(each.dim()))).contiguous(),
    ]
    outcomes = [torch.empty_like(view).squeeze().stride()]
    for operation in operations:
        try:
            outcomes.append(operation(view).data_ptr() == view.data_ptr())
        except RuntimeError:
            outcomes.append("fails")
    return outcomes


def random_crop(seed):
    chance = random.Random(seed)
    shape = [chance.choice([2, 8, 9, 16]) for _ in range(chance.randint(2, 4))]
    view = pattern(seed, 4 * math.prod(shape)).view(shape)
    for axis, size in enumerate(shape):
        start, step = chance.choice([0, 0, 1, 4]) % size, chance.choice([1, 1, 2, 4])
        some = slice(start, start + chance.choice([1, 2, 4, size]), step)
        view = view[(slice(None),) * axis + (chance.choice([some, some, slice(None)]),)]
    if chance.random() < 0.3:
        view = view[..., -1]
    return view.permute(chance.sample(range(view.dim()), view.dim())) if seed % 3 == 0 else view


def test_view_with_gaps_is_copied_or_aliased_by_the_same_operations_as_on_stock():
    for seed, got in enumerate(items(random_crop, 1500)):
        expected = random_crop(seed)
        assert same(got, expected) and aliasing(got) == aliasing(expected), seed


def test_gaps_of_a_view_hold_nothing_of_earlier_batches():
    churn()
    for column in items(lambda _: table(0, 500)[:, 1], 20):
        whole = torch.empty(0, dtype=torch.int32).set_(column.untyped_storage())
        assert whole.count_nonzero() == 500 < len(whole)


def test_one_column_from_each_of_many_matrices_costs_about_the_columns():
    matrices, before = [table(index, 512) for index in range(64)], shared_bytes()
    # On stock each matrix would move to shared memory once.
    kept = list(items(lambda index: [matrix[:, index] for matrix in matrices], 4))
    assert shared_bytes() - before <= 2 * 64 * MIB
    # Each element has a gap as large beside it, and each batch has a table of its views.
    assert shmpool.stats().peak_used_bytes <= 4 * (2 * 64 * 512 * 4 + 8192)
    assert same(kept, [[matrix[:, index] for matrix in matrices] for index in range(4)])


def test_small_crops_of_a_volume_fit_a_pool_far_smaller_than_their_span():
    def crop(index):
        return volume[index : index + 12, 3 * index : 3 * index + 16, 5:21].permute(2, 0, 1)

    shmpool.enable(max_size="1MiB")
    volume = pattern(0, 16 * MIB).view(64, 256, 256)
    assert same(list(items(crop, 30)), [crop(index) for index in range(30)])


def test_gappy_view_keeps_its_dtype_shape_and_values():
    dtypes = [torch.bool, torch.bfloat16, torch.float64, torch.complex128]

    def views(index):
        base = (table() % 5).to(dtypes[index])
        return [base[:, 7], base[::50, 100:103].T, base[None, 1::99, None, 9], base[::300, :0]]

    assert same(list(items(views, 4)), [views(index) for index in range(4)])


OVERLAPPING = {
    "same_column": lambda t: [t[:, 5], t[:, 5]],
    "part_of_a_column": lambda t: [t[:, 5], t[100:900:3, 5]],
    "column_and_row": lambda t: [t[:, 5], t[700]],
    "column_and_element": lambda t: [t[:, 5], t[400, 5], t[400, 6]],
    "column_and_diagonal": lambda t: [t[:, 5], t.diagonal()],
    "column_and_table": lambda t: [t[:, 5], t],
    "crops": lambda t: [t[10:500, 10:20], t[490:990, 15:25].T],
    "chain": lambda t: [t[:, 1], t[:, 900], t[:, 2], t[500, :901]],
    "other_dtype": lambda t: [t[:, 5], t.view(torch.uint8)[:, 21], t.view(torch.int64)[:, 2]],
    "windows": lambda t: [t[:, 5].unfold(0, 4, 2)],
    "expanded": lambda t: [t[:, 5, None].expand(1000, 3)],
    "interleaved": lambda t: [t[::2, 5], t[1::2, 5], t[:, 6]],
}


def check_aliasing(got, expected, case):
    """A write through each view must show in exactly the elements where it shows locally."""
    assert same(got, expected), case
    for number, pair in enumerate(zip(got, expected, strict=True)):
        for view in pair:
            (view[..., 0] if view.dim() > 1 else view).fill_(number + 1)
        assert same(got, expected), f"{case}: after a write through view {number}"
    for number, pair in enumerate(zip(got, expected, strict=True)):
        for view in pair:
            view.fill_(number + 100)
        assert same(got, expected), f"{case}: after filling view {number}"


def test_views_alias_exactly_where_their_elements_overlap():
    names = list(OVERLAPPING)
    batches = items(lambda index: OVERLAPPING[names[index]](table()), len(names))
    for name, got in zip(names, batches, strict=True):
        check_aliasing(got, OVERLAPPING[name](table()), name)


def random_views(seed):
    chance, base = random.Random(seed), table(seed, 512)

    def some():
        start = chance.choice([0, 1, 2, 256])
        return slice(start, start + chance.choice([1, 2, 256]), chance.choice([1, 1, 2, 32]))

    views = [base[some(), some()] for _ in range(chance.randint(2, 5))]
    return [view.T if chance.random() < 0.3 else view for view in views]


@pytest.mark.parametrize("count", [150, pytest.param(5000, marks=pytest.mark.long)])
def test_random_views_alias_exactly_where_their_elements_overlap(count):
    for seed, got in zip(range(count), items(random_views, count), strict=True):
        check_aliasing(got, random_views(seed), seed)
