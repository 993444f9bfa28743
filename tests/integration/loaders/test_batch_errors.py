"""An error takes its batch's place, and the loader goes on."""

import threading

import pytest
import torch

import shmpool
from support import (
    MIB,
    Numbered,
    Unloadable,
    check,
    check_epoch,
    items,
    loader,
    pattern,
    stack,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("pool")


@pytest.mark.parametrize("collate", [None, stack])
def test_keeping_every_batch_ends_in_an_error_that_says_so(collate):
    shmpool.enable(max_size="21MiB")
    kept = []
    with pytest.raises(shmpool.OutOfSharedMemoryError) as caught:
        kept.extend(loader(Numbered(100, MIB), num_workers=1, collate_fn=collate))
    for words in ("2097152 bytes", "max_size=21 MiB", "holds 20 MiB", "in flight", "Keep clones"):
        assert words in str(caught.value)
    check_epoch(kept, 20)
    del kept, caught
    check_epoch(loader(Numbered(100, MIB), collate_fn=collate), 100)


def test_batch_larger_than_the_pool_fails_alone():
    shmpool.enable(max_size="1MiB")
    batches = iter(items(lambda index: pattern(index, 2 * MIB if index == 1 else 64), 3))
    assert torch.equal(next(batches), pattern(0, 64))
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="batch_size"):
        next(batches)
    assert torch.equal(next(batches), pattern(2, 64))


def raise_local_class():
    class LocalError(Exception):
        pass

    raise LocalError("the cause")


def raise_at_length():
    raise KeyError("\N{SNOWMAN}" * 100_000 + "the cause")


def shrunk():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(8)
    return tensor


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (threading.Lock, TypeError, "cannot pickle '_thread.lock'"),
        (lambda: torch.ones(1, requires_grad=True) * 2, RuntimeError, "non-leaf tensor"),
        (Unloadable, ValueError, "not a number"),
        (raise_local_class, RuntimeError, "LocalError: the cause"),
        (raise_at_length, KeyError, "the cause"),
        (shrunk, RuntimeError, "storage with 8 bytes"),
    ],
)
def test_batch_that_cannot_cross_raises_its_own_error_and_leaks_nothing(make, kind, words):
    def sample(index):
        return (pattern(index), make()) if index == 1 else stack([(pattern(index), index)])

    batches = iter(items(sample, 3, persistent_workers=True))
    assert check(next(batches)) == [0]
    with pytest.raises(kind, match=words):
        next(batches)
    assert check(next(batches)) == [2]
    wait_until(lambda: shmpool.stats().used_bytes == 0)
