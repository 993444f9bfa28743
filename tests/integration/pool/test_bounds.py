import os
import random

import psutil
import pytest
import torch

import shmpool
from shmpool._loader import protocol
from support import (
    MIB,
    Numbered,
    after,
    call,
    check,
    check_epoch,
    items,
    loader,
    pattern,
    wait_until,
)

pytestmark = [pytest.mark.usefixtures("pool"), pytest.mark.filterwarnings("ignore:This DataLoader")]


def break_early(persistent, epochs):
    shmpool.enable(size="2MiB")
    batches = loader(
        Numbered(100, 65536), persistent_workers=persistent, multiprocessing_context="fork"
    )
    figures = set()
    for _ in range(epochs):
        assert check(next(iter(batches))) == [0, 1]
        figures.add((shmpool.stats().reserved_bytes, count_descriptors()))
    print(len(figures))


def count_descriptors():
    """In a fork, for which the housekeeping thread stops, so that it has no file open."""
    if (pid := os.fork()) == 0:
        os._exit(psutil.Process().num_fds())
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("persistent", "epochs"),
    [
        (True, 300),
        (False, 30),
        pytest.param(True, 1000, marks=pytest.mark.long),
        pytest.param(False, 1000, marks=pytest.mark.long),
    ],
)
def test_early_breaks_grow_neither_the_pool_nor_the_descriptors(persistent, epochs):
    assert call(break_early, persistent, epochs, timeout=550)[0] == "1\n"


@pytest.mark.parametrize("order", ["shuffled", "rising"])
def test_ragged_batches_with_kept_labels_fragment_little(order):
    chance = random.Random(0)
    sizes = [int(2 ** chance.uniform(12, 25)) for _ in range(600)]
    sizes.sort(key=None if order == "rising" else lambda _: 0)

    def make(index):
        return torch.full((sizes[index],), index % 251, dtype=torch.uint8), torch.tensor(index)

    labels = []
    for data, label in items(make, 600, num_workers=2):
        assert data.min() == data.max() == label % 251
        labels.append(label)
    stats = shmpool.stats()
    assert torch.equal(torch.stack(labels), torch.arange(600))
    assert stats.reserved_bytes <= 1.5 * stats.peak_used_bytes + 4 * MIB


def keep_a_million():
    shmpool.enable()
    thousands = items(
        lambda n: torch.arange(1000 * n, 1000 * n + 1000).split(1), 1000, num_workers=2
    )
    kept = [tensor for batch in thousands for tensor in batch]
    assert shmpool.stats().live_blocks == 1_000_000
    check_epoch(loader(Numbered(100)), 100)
    assert [tensor.item() for tensor in kept] == list(range(1_000_000))
    del kept
    print(shmpool.stats().live_blocks)


@pytest.mark.long
def test_a_million_small_tensors_can_be_kept():
    assert call(keep_a_million)[0] == "0\n"


def use_256_workers():
    shmpool.enable()
    check_epoch(loader(Numbered(2048), num_workers=256, multiprocessing_context="fork"), 2048)
    print(shmpool.stats().allocations)


@pytest.mark.long
def test_256_workers():
    assert call(use_256_workers, within=after("ulimit -n 4096"))[0] == "2048\n"


def start_under_a_limit():
    shmpool.enable()
    for method in ("fork", "spawn"):
        check_epoch(loader(Numbered(8, 16 * MIB), multiprocessing_context=method), 8)
    print(psutil.Process().memory_info().vms)


def test_half_the_address_space_is_left_under_ulimit_v():
    out, _ = call(start_under_a_limit, within=after("ulimit -v 16777216"))
    assert int(out) < 8192 * MIB


def reach_the_file_size_limit():
    start_under_a_limit()
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="ulimit -f"):
        list(items(lambda _: shmpool.empty(1024 * MIB, dtype=torch.uint8)))


def test_pool_starts_under_ulimit_f_and_names_it_when_it_binds():
    assert call(reach_the_file_size_limit, within=after("ulimit -f 1048576"))[1] == ""


def fill_the_block_table():
    shmpool.enable(size=0)
    kept = []
    with pytest.raises(shmpool.OutOfSharedMemoryError, match=r"limit of \d+ live blocks"):
        kept.extend(items(lambda n: [pattern(n, 4) for _ in range(1000)], 1000))
    print(all(tensor == n for n, batch in enumerate(kept) for tensor in batch))


def test_full_block_table_is_named():
    assert call(fill_the_block_table, within=after("ulimit -f 65536"))[0] == "True\n"


@pytest.mark.parametrize(("prefetched", "allocations"), [(4, 0), (100, 100)])
def test_short_pickles_skip_the_pool_while_all_prefetched_ones_fit_the_socket(
    prefetched, allocations, monkeypatch
):
    monkeypatch.setattr(protocol, "_BUFFER", 212_992)  # the most that Linux grants by default
    before = shmpool.stats().allocations
    batches = iter(items(lambda index: f"{index:12000}", 100, prefetch_factor=prefetched))
    wait_until(lambda: batches._worker_result_queue.qsize() == prefetched)
    assert list(batches) == [f"{index:12000}" for index in range(100)]
    assert shmpool.stats().allocations - before == allocations
