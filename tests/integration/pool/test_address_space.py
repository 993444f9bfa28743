"""Sandboxes for generated code limit the address space of a child that has inherited the pools."""

import functools
import multiprocessing
import resource

import numpy as np
import psutil
import pytest
import torch

import shmpool
from carriers import moves_in_place
from forked import in_fork
from machines import GIB
from support import MIB, Numbered, check_epoch, items, loader, pattern

pytestmark = pytest.mark.usefixtures("pool")

FORK = multiprocessing.get_context("fork")
# The first limit that people try, and one that only a CPU build of torch fits.
LIMITS = [16 * GIB, 4 * GIB]


def mapped():
    return psutil.Process().memory_info().vms


def limit_to(size):
    resource.setrlimit(resource.RLIMIT_AS, (size, size))


def mapped_of_pools():
    parts = psutil.Process().memory_maps()
    return sum(part.size for part in parts if "memfd:shmpool" in part.path)


@pytest.fixture(params=LIMITS, ids=lambda size: f"{size // GIB}GiB")
def limit(request):
    """A limit for the children of a trainer that holds a block in each pool."""
    if mapped() - mapped_of_pools() > request.param - GIB:
        pytest.skip("this process needs that much address space without the pools")
    batch, shared = next(iter(items(pattern))), pattern(1).share_memory_()
    yield request.param
    assert torch.equal(batch, pattern(0)) and torch.equal(shared, pattern(1))


def allocate_and_answer(pair):
    scratch = bytearray(200_000_000)
    return pair[0] + 1, pair[1] + 1, len(scratch)


def question(index):
    return pattern(index, 8 * MIB), pattern(index, 8 * MIB).numpy()


def check_answer(index, answer):
    tensor, array, size = answer
    assert torch.equal(tensor, pattern(index + 1, 8 * MIB)) and size == 200_000_000
    assert np.array_equal(array, tensor.numpy())


def test_limited_pool_task_allocates_and_trades_arrays_and_tensors(limit):
    with FORK.Pool(1, limit_to, (limit,)) as workers:
        for index in range(2):
            check_answer(index, workers.apply_async(allocate_and_answer, [question(index)]).get(60))


def test_limited_loader_worker_allocates_and_sends_batches(limit):
    before = shmpool.stats().allocations
    batches = items(
        lambda index: allocate_and_answer(question(index)),
        2,
        worker_init_fn=lambda _: limit_to(limit),
    )
    for index, answer in enumerate(batches):
        check_answer(index, answer)
    assert shmpool.stats().allocations >= before + 4


def test_limited_child_allocates_shares_and_runs_a_loader(limit):
    def child():
        limit_to(limit)
        answer = allocate_and_answer(question(0))
        answer[0].share_memory_()
        check_answer(0, answer)
        check_epoch(loader(Numbered(8, MIB), multiprocessing_context="fork"), 8)

    in_fork(child)


def test_worker_makes_more_results_than_its_limit_could_map():
    make = functools.partial(pattern, size=16 * MIB)
    with FORK.Pool(1, lambda: limit_to(mapped() + 200 * MIB)) as workers:
        kept = [workers.apply_async(make, [index]).get(60) for index in range(20)]
    assert all(torch.equal(result, make(index)) for index, result in enumerate(kept))


@pytest.mark.parametrize(
    "form",
    [pytest.param(torch.Tensor.detach, marks=moves_in_place), torch.Tensor.numpy],
    ids=["tensor", "array"],
)
def test_receiver_that_cannot_map_a_block_names_the_limit_and_reads_on(form):
    reader, writer = FORK.Pipe(duplex=False)

    def receive():
        limit_to(mapped() + 40 * MIB)
        with pytest.raises(shmpool.OutOfSharedMemoryError, match=r"48 MiB.*ulimit -v"):
            reader.recv()
        assert np.array_equal(reader.recv(), pattern(1, MIB))

    with reader, writer:
        child = FORK.Process(target=receive, daemon=True)
        child.start()
        writer.send(form(pattern(0, 48 * MIB)))
        writer.send(form(pattern(1, MIB)))
        child.join(60)
    assert child.exitcode == 0
