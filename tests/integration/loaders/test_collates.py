"""Any collate writes straight into the pool, and still behaves as if its memory were private."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import shmpool
from forked import FORK, fork, succeeded
from support import MIB, churn, items, pattern, place_of

SIZE = 4 * MIB

pytestmark = [pytest.mark.usefixtures("pool"), pytest.mark.timeout(60)]


def collated(collate, length=6, **options):
    """A loader whose batches are ``collate(index)``."""
    return items(int, length, collate_fn=collate, **options)


def rows(index):
    return [pattern(index + row, MIB) for row in range(4)]


def place(batch):
    return place_of(batch.ctypes.data if isinstance(batch, np.ndarray) else batch.data_ptr())


def holds(batch, index, size=SIZE):
    return np.array_equal(np.asarray(batch), pattern(index, size).numpy())


BUILDERS = {
    "pad_sequence": lambda parts: pad_sequence([*parts, parts[0][:100]], batch_first=True),
    "torch.cat": torch.cat,
    "torch.stack": torch.stack,
    "arithmetic": lambda parts: (torch.stack(parts).float() - 3) / 2,
    "permuted": lambda parts: torch.stack(parts).T,
    "np.stack": lambda parts: np.stack([part.numpy() for part in parts]),
    "from_numpy": lambda parts: torch.from_numpy(np.stack([part.numpy() for part in parts])),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_collates_output_arrives_where_the_worker_wrote_it(name):
    def collate(parts):
        batch = BUILDERS[name](parts)
        return {"data": batch, "place": place(batch)}

    shmpool.enable(size="64MiB")
    for index, batch in zip(range(6), items(rows, 6, collate_fn=collate), strict=True):
        expected = BUILDERS[name](rows(index))
        assert type(batch["data"]) is type(expected) and np.array_equal(batch["data"], expected)
        assert place(batch["data"]) == batch["place"]


def tensor(index):
    return pattern(index, SIZE)


def array(index):
    return pattern(index, SIZE).numpy().copy()


# How to make the output, what to keep of it, and how to reach its elements through that.
KEPT = {
    "tensor": (tensor, lambda out: out, np.asarray),
    "view": (tensor, lambda out: out[1000:2000], np.asarray),
    "detached": (tensor, torch.Tensor.detach, np.asarray),
    "numpy_view": (tensor, torch.Tensor.numpy, np.asarray),
    "dlpack": (tensor, torch.from_dlpack, np.asarray),
    "storage": (
        tensor,
        torch.Tensor.untyped_storage,
        lambda kept: torch.empty(0, dtype=torch.int32).set_(kept).numpy(),
    ),
    "base_of_the_output": (lambda index: tensor(index)[:], lambda out: out._base, np.asarray),
    "array": (array, lambda out: out, np.asarray),
    "array_view": (array, lambda out: out[1000:2000], np.asarray),
    "memoryview": (array, memoryview, np.asarray),
    "tensor_on_the_array": (array, torch.from_numpy, np.asarray),
    "base_of_the_array": (lambda index: array(index)[:], lambda out: out.base, np.asarray),
    "tensor_under_the_array": (
        lambda index: tensor(index).numpy(),
        lambda out: out.base,
        np.asarray,
    ),
}


@pytest.mark.parametrize("name", KEPT)
def test_what_a_collate_keeps_and_the_batch_that_it_sent_never_change_each_other(name):
    make, keep, elements = KEPT[name]
    kept = []

    def collate(index):
        untouched = all((elements(each) != -2).all() for each in kept)
        for each in kept:
            elements(each)[:] = -1
        out = make(index)
        kept.append(keep(out))
        return out, untouched

    batches = collated(collate, 3, persistent_workers=True)
    first = list(batches)
    assert [holds(out, index) for index, (out, _) in enumerate(first)] == [True] * 3
    for out, _ in first:
        out[:] = -2
    assert [untouched for _, untouched in batches] == [True] * 3
    assert all((out == -2).all() for out, _ in first)


@pytest.mark.parametrize("make", [tensor, array])
def test_collate_that_keeps_its_whole_batch_does_not_change_it(make):
    batch = {}

    def collate(index):
        if batch:
            batch["parts"][0][:] = -1
        batch["parts"] = [make(index)]
        return batch

    assert all(holds(each["parts"][0], index) for index, each in enumerate(list(collated(collate))))


def test_array_under_a_sent_tensor_can_be_kept_and_refilled():
    kept = []

    def collate(index):
        for each in kept:
            each[:] = -1
        kept.append(array(index))
        return torch.from_numpy(kept[-1])

    assert all(holds(batch, index) for index, batch in enumerate(list(collated(collate))))


@pytest.mark.parametrize("make", [tensor, array])
@pytest.mark.parametrize("cached", ["output", "temporary"])
def test_collate_that_caches_does_not_use_up_max_size(cached, make):
    cache = {}

    def collate(index):
        cache[index] = make(index)
        out = cache[index] if cached == "output" else make(index)
        return out, all(holds(cache[earlier], earlier) for earlier in (0, index // 2))

    shmpool.enable(max_size=4 * SIZE)
    batches = collated(collate, 12, prefetch_factor=1, timeout=0)
    for index, (batch, cache_is_intact) in zip(range(12), batches, strict=True):
        assert holds(batch, index) and cache_is_intact
    assert shmpool.stats().reserved_bytes <= 4 * SIZE


def test_temporaries_larger_than_max_size_are_no_obstacle():
    def collate(index):
        large = [tensor(index) for _ in range(4)], array(index), pattern(index, 8 * SIZE)
        return large[-1][: MIB // 4]

    shmpool.enable(max_size=2 * SIZE)
    assert [holds(batch, index, MIB) for index, batch in enumerate(collated(collate))] == [True] * 6


@pytest.mark.parametrize("make", [tensor, array])
def test_fork_inside_a_collate_shares_no_temporary(make):
    def collate(index):
        childs, parents, written = make(index), make(index), FORK.Event()

        def child():
            childs[:] = -1
            fresh = make(-5)
            written.wait()
            assert holds(parents, index) and holds(fresh, -5) and (childs == -1).all()

        pid = fork(child)
        parents += 1
        later = make(index + 2)
        written.set()
        return succeeded(pid), childs, parents, later

    for index, (child_was_right, *outputs) in enumerate(list(collated(collate, 3))):
        assert child_was_right
        assert [holds(out, index + offset) for offset, out in enumerate(outputs)] == [True] * 3


@pytest.mark.parametrize("make", [tensor, array])
def test_child_forked_in_a_collate_keeps_its_copy_after_the_batch_is_sent_and_reused(make):
    reused, verdicts = FORK.Event(), FORK.SimpleQueue()

    def collate(index):
        out, temporary = make(index), make(index + 1)

        def child():
            reused.wait(30)
            verdicts.put(holds(out, index) and holds(temporary, index + 1))

        fork(child)
        return out

    batches = collated(collate, 1, persistent_workers=True)
    [batch] = batches
    assert holds(batch, 0)
    batch[:] = -1
    del batch
    churn(SIZE // 2)
    reused.set()
    assert verdicts.get()


def test_tensor_in_a_collate_is_private_until_it_is_shared_on_purpose():
    kept = []

    def collate(index):
        if index:
            kept[0].add_(1)
            return None
        kept.append(out := tensor(0))
        view, before = out[10:], out.is_shared()
        out.share_memory_()
        assert succeeded(fork(lambda: out.add_(1)))
        return out, before, out.is_shared(), int(view[0] - tensor(0)[10])

    (out, *answers), _ = collated(collate, 2)
    assert answers == [False, True, 1] and holds(out, 2)


def test_default_collates_output_that_is_shared_on_purpose_stays_shared():
    kept = []

    def collate(index):
        kept.append(torch.utils.data.default_collate([tensor(0)]).share_memory_())
        return kept[0].add_(index)

    first, _ = collated(collate, 2)
    assert holds(first[0], 1)


def test_resizing_inside_a_collate_keeps_the_contents():
    def collate(index):
        count = SIZE // 4
        grown, shrunk, small = tensor(index), tensor(index), pattern(index, 64)
        grown.resize_(2 * count)[count:] = -1
        shrunk.untyped_storage().resize_(MIB)
        small.resize_(count)[16:] = -1
        filled = torch.cat([tensor(index)], out=torch.empty(0, dtype=torch.int32))
        longer, shorter = array(index), array(index)
        longer.resize(2 * count, refcheck=False)
        shorter.resize(MIB // 4, refcheck=False)
        return grown, shrunk.resize_(MIB // 4), small, filled, longer, shorter

    for index, batch in enumerate(list(collated(collate, 3))):
        grown, shrunk, small, filled, longer, shorter = batch
        assert holds(grown[: SIZE // 4], index) and (grown[SIZE // 4 :] == -1).all()
        assert holds(small[:16], index, 64) and (small[16:] == -1).all()
        assert holds(longer[: SIZE // 4], index) and not longer[SIZE // 4 :].any()
        assert holds(filled, index) and holds(shrunk, index, MIB) and holds(shorter, index, MIB)


def test_zeros_in_a_collate_are_zeros_on_reused_memory():
    def collate(_):
        return (
            np.zeros(SIZE, np.uint8),
            torch.zeros(SIZE, dtype=torch.uint8),
            np.ones(SIZE, np.uint8),
        )

    for zeros, more, ones in collated(collate, 12):
        assert not zeros.any() and not more.any() and ones.all()
        zeros[:] = more[:] = 255


@pytest.mark.parametrize("make", [tensor, array])
def test_threads_inside_a_collate_make_and_free_its_memory(make):
    def collate(index):
        mine = [make(-1) for _ in range(3)]
        out = make(index)
        with ThreadPoolExecutor(3) as threads:
            freed = threads.submit(mine.clear)
            theirs = list(threads.map(make, [index + 1, index + 2]))
            threads.submit(out.__iadd__, 3).result()
            freed.result()
        return *theirs, out, make(index + 4)

    for index, batch in enumerate(collated(collate, 5)):
        assert [holds(out, index + 1 + offset) for offset, out in enumerate(batch)] == [True] * 4


def test_what_another_thread_allocates_during_a_collate_is_not_in_the_pool():
    kept = []

    def collate(index):
        thread = threading.Thread(target=lambda: kept.extend([tensor(index), array(index)]))
        thread.start()
        thread.join()
        return shmpool.stats().used_bytes, holds(kept[0], 0)

    assert all(used < SIZE and intact for used, intact in collated(collate, 3))


def test_collate_that_raises_leaves_nothing_in_the_pool():
    def collate(index):
        out = tensor(index), array(index)
        return out[0] if index % 4 == 3 else os.stat("")

    shmpool.enable(max_size=4 * SIZE)
    batches = iter(collated(collate, 8, prefetch_factor=1))
    for index in range(8):
        if index % 4 == 3:
            assert holds(next(batches), index)
        else:
            with pytest.raises(FileNotFoundError):
                next(batches)
    assert list(batches) == [] and shmpool.stats().used_bytes == 0


def test_bytes_of_any_length_arrive_whole_with_their_types_and_identities():
    lengths = [0, 1, *(2**n + d for n in (12, 15, 16, 20) for d in (-1, 0, 1)), 24 * MIB + 3]

    def make(index):
        data = random.Random(index).randbytes(lengths[index])
        return data, bytearray(data[: 2 * MIB]), data[:MIB].hex(), data

    for index, batch in enumerate(list(items(make, len(lengths), num_workers=2))):
        assert [type(part) for part in batch] == [bytes, bytearray, str, bytes]
        assert (batch == make(index), batch[0] is batch[3]) == (True, True)


def test_many_bytes_payloads_beside_tensors_arrive_in_their_places():
    def make(index):
        return [(bytes([n]) * (70_000 + index), pattern(n, 64)) for n in range(100)]

    for index, batch in enumerate(list(items(make, 3))):
        for (data, row), (expected, expected_row) in zip(batch, make(index), strict=True):
            assert (data == expected, torch.equal(row, expected_row)) == (True, True)


@pytest.mark.parametrize("place", ["worker", "trainer"])
def test_new_shared_storage_is_zero_as_on_stock(pool, place):
    def pad(index):
        row = torch.empty(0, dtype=torch.int32)
        row.set_(row._typed_storage()._new_shared(4096))
        row[: 4096 - 200 * index] = index + 1
        return row

    for index, row in enumerate(items(pad, 20) if place == "worker" else map(pad, range(20))):
        assert row.tolist() == [index + 1] * (4096 - 200 * index) + [0] * (200 * index)
