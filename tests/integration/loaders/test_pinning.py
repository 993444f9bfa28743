"""Torch's real pin-memory thread. With no GPU, a copy stands in for the pinning call."""

import dataclasses
import resource

import pytest
import torch
from torch.utils.data._utils import pin_memory

import shmpool
from support import MIB, Numbered, Unloadable, check, check_epoch, churn, items, loader, pattern

pytestmark = pytest.mark.usefixtures("pool", "pinning")


def test_persistent_pinned_loader_over_epochs_and_early_breaks():
    batches = loader(Numbered(40), pin_memory=True, persistent_workers=True)
    for _ in range(4):
        assert check(next(iter(batches))) == [0, 1]
        kept = list(batches)
        check_epoch(kept, 40)
    assert not kept[0][0].is_shared() and shmpool.stats().allocations >= 160
    del batches
    assert shmpool.stats().used_bytes == 0


@dataclasses.dataclass
class Opaque:
    tensor: torch.Tensor


def test_parts_that_pinning_leaves_in_the_pool_survive_its_reuse():
    def make(index):
        parts = [pattern(index + part, MIB) for part in range(3)]
        return {"pinned": parts[0], "array": parts[1].numpy(), "object": Opaque(parts[2])}

    kept = list(items(make, 24, pin_memory=True, num_workers=2))
    churn(MIB)
    for index, batch in enumerate(kept):
        parts = batch["pinned"], torch.from_numpy(batch["array"]), batch["object"].tensor
        assert all(torch.equal(part, pattern(index + n, MIB)) for n, part in enumerate(parts))
    del kept, batch, parts
    assert shmpool.stats().used_bytes == 0


def test_wide_batches_do_not_run_the_thread_out_of_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        [batch] = items(lambda _: [pattern(n, 64) for n in range(1000)], pin_memory=True)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(torch.equal(row, pattern(n, 64)) for n, row in enumerate(batch))


def test_errors_take_their_batchs_place_and_the_thread_lives():
    shmpool.enable(max_size="1MiB")
    makers = [Unloadable, lambda: pattern(0, 2 * MIB), lambda: pattern(2)]
    batches = iter(items(lambda index: makers[index](), 3, pin_memory=True))
    with pytest.raises(ValueError, match="not a number"):
        next(batches)
    with pytest.raises(shmpool.OutOfSharedMemoryError):
        next(batches)
    assert torch.equal(next(batches), pattern(2))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("timeout", [0, 60])
def test_exception_that_ends_the_thread_is_the_cause(monkeypatch, timeout):
    class Fatal(BaseException):
        pass

    def fail(*_):
        raise Fatal("no pinning today")

    monkeypatch.setattr(pin_memory, "pin_memory", fail)
    with pytest.raises(RuntimeError, match=r"(?s)^Pin memory thread exited.*no pinning") as caught:
        next(iter(items(pattern, pin_memory=True, timeout=timeout)))
    assert isinstance(caught.value.__cause__, Fatal)
