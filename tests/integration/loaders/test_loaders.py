import gc
import os
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

import shmpool
from support import (
    MIB,
    Made,
    Numbered,
    check,
    check_epoch,
    items,
    loader,
    pattern,
    place_of,
    stack,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("pool")


class Stream(IterableDataset):
    """The second worker ends early."""

    def __iter__(self):
        indices = range(100, 104) if get_worker_info().id else range(12)
        return ((pattern(index), index) for index in indices)


@pytest.mark.parametrize(
    ("persistent", "method"),
    [
        (False, "fork"),
        (True, "fork"),
        pytest.param(True, "spawn", marks=pytest.mark.long),
        (False, "forkserver"),
    ],
)
def test_map_and_iterable_loaders_run_side_by_side(method, persistent):
    options = {"multiprocessing_context": method, "persistent_workers": persistent}
    mapped, streamed = (
        loader(Numbered(16), **options),
        loader(Stream(), collate_fn=stack, **options),
    )
    for _ in range(2 if persistent else 1):
        first, second = zip(*zip(mapped, streamed, strict=True), strict=True)
        check_epoch(first, 16)
        assert sorted(i for batch in second for i in check(batch)) == [*range(12), *range(100, 104)]
        assert shmpool.stats().live_blocks == 32


@pytest.mark.parametrize("collate", [None, stack])
def test_each_tensor_takes_one_block_and_blocks_are_reused(collate):
    for batch in loader(Numbered(400, 64 << 10), collate_fn=collate):
        assert check(batch) and batch[0].is_shared()
    del batch
    stats = shmpool.stats()
    assert (stats.allocations, stats.reserved_bytes, stats.used_bytes) == (400, 4 * MIB, 0)


def test_default_collate_stacks_into_the_block_that_the_trainer_gets():
    def collate(samples):
        batch = default_collate(samples)
        return batch, place_of(batch[0].data_ptr())

    for batch, place in loader(Numbered(8), collate_fn=collate, multiprocessing_context="fork"):
        assert check(batch) and place_of(batch[0].data_ptr()) == place


def test_refilled_buffer_does_not_change_earlier_batches():
    buffer = pattern(0)
    kept = list(items(lambda index: buffer.copy_(pattern(index)), 20))
    assert all(torch.equal(row, pattern(index)) for index, row in enumerate(kept))


def test_batch_that_a_worker_returns_twice_arrives_twice():
    cache = []

    def same(_):
        cache.append(cache[0] if cache else default_collate([pattern(5)]))
        return cache[0]

    assert [torch.equal(batch[0], pattern(5)) for batch in list(items(same, 6))] == [True] * 6


def test_two_storages_on_one_block_both_arrive():
    def twice(_):
        batch = default_collate([pattern(5)])
        return batch, torch.from_numpy(batch.numpy())

    [(first, second)] = items(twice)
    assert torch.equal(first[0], pattern(5)) and torch.equal(second[0], pattern(5))


def test_moving_every_batch_does_not_grow_the_pool():
    shmpool.enable(size="4MiB", max_size="4MiB")
    check_epoch(
        ([part.share_memory_() for part in batch] for batch in loader(Numbered(400, 65536))), 400
    )


def test_loader_inside_a_worker():
    def inner(index):
        batches = list(DataLoader(Numbered(8), 2))
        return batches[index], batches[3 - index][0] + 0

    for index, (batch, other) in enumerate(list(items(inner, 4))):
        assert check(batch) == [2 * index, 2 * index + 1]
        assert torch.equal(other[0], pattern(6 - 2 * index))


@pytest.mark.parametrize("sizes", [(8, 4), (4, 8)])
def test_ragged_batch_fails_as_in_stock_and_harms_no_neighbour(sizes):
    def sample(index):
        return pattern(index, 4 * sizes[index % 2] if index in (2, 3) else 64), index

    batches = iter(loader(Made(sample, 6), multiprocessing_context="fork"))
    first = next(batches)
    with pytest.raises(RuntimeError, match=r"equal size|not resizable"):
        next(batches)
    assert check(first) + check(next(batches)) == [0, 1, 4, 5]


def test_empty_samples_collate():
    batches = loader(Made(lambda _: torch.empty(0, 3), 2), multiprocessing_context="fork")
    assert [batch.shape for batch in batches] == [(2, 0, 3)]


def test_index_lists_that_do_not_fit_the_pipe_stay_in_order():
    lists = [[1, 2], list(range(30_000)), [3], torch.tensor([4, 5]), [np.int64(6)]] * 3
    options = {"batch_sampler": lists, "num_workers": 1, "collate_fn": list, "timeout": 60}
    got = DataLoader(Made(int, 30_000), multiprocessing_context="fork", **options)
    assert list(got) == [list(map(int, indices)) for indices in lists]


def test_deep_prefetch_fills_the_channel_and_still_shuts_down_cleanly():
    batches = iter(loader(Numbered(100_000, 64), 1, num_workers=1, prefetch_factor=20_000))
    check_epoch((next(batches) for _ in range(100)), 100)
    waiting = batches._data_queue.qsize
    wait_until(lambda: waiting() > 100)
    time.sleep(0.5)
    [worker] = batches._workers
    del batches
    assert worker.exitcode == 0 and shmpool.stats().used_bytes == 0


def test_iterator_in_a_garbage_cycle_ends_a_worker_that_never_got_a_batch():
    cycle = [iter(loader(Numbered(2), multiprocessing_context="fork"))]
    cycle.append(cycle)
    workers = cycle[0]._workers
    del cycle
    gc.collect()
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_loaders_on_several_threads():
    def work(results):
        for _ in range(5):
            results.append(list(loader(Numbered(40), multiprocessing_context="fork")))

    results = []
    threads = [threading.Thread(target=work, args=(results,)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 20
    for batches in results:
        check_epoch(batches, 40)


def test_programs_that_a_trainer_or_a_worker_runs_inherit_no_descriptor():
    def inherited(_):
        shared = torch.UntypedStorage._new_shared(100)
        return "shmpool" in os.popen("ls -l /proc/self/fd; echo").read(), shared.nbytes()

    assert inherited(0) == next(iter(items(inherited))) == (False, 100)


def test_persistent_worker_that_cannot_join_the_pool_names_the_cause_in_every_epoch(monkeypatch):
    def refuse(*_):
        raise OSError("the pool cannot be mapped")

    monkeypatch.setattr("shmpool._loader.worker._serve", refuse)
    epoch = items(pattern, 2, persistent_workers=True, timeout=20)
    for _ in range(3):
        with pytest.raises(OSError, match="the pool cannot be mapped"):
            list(epoch)
