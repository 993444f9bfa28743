import pytest
import torch

import shmpool
from support import MIB, Numbered, call, check, check_epoch, items, loader, pattern

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def copy_behind_a_busy_gpu(pinned):
    shmpool.enable(size="64MiB")
    batches = loader(Numbered(200, MIB), pin_memory=pinned, persistent_workers=True)
    for _ in range(2):
        assert check(next(iter(batches))) == [0, 1]
        on_gpu = []
        for batch in batches:
            assert batch[0].is_pinned() == pinned
            torch.cuda._sleep(5_000_000)  # so that the copy runs long after the batch is dropped
            on_gpu.append([part.cuda(non_blocking=True) for part in batch])
        check_epoch([[part.cpu() for part in batch] for batch in on_gpu], 200)
    print(shmpool.stats().allocations >= 400, shmpool.stats().reserved_bytes == 64 * MIB)


@pytest.mark.parametrize("pinned", [True, False])
def test_non_blocking_copies_survive_reuse(pinned):
    assert call(copy_behind_a_busy_gpu, pinned)[0] == "True True\n"


def on_both_devices(index):
    return pattern(index).cuda(), pattern(index), torch.nn.Parameter(torch.ones(3, device="cuda"))


def receive_cuda_tensors():
    shmpool.enable()
    batches = items(on_both_devices, 8, multiprocessing_context="spawn", persistent_workers=True)
    for index, (on_gpu, on_cpu, parameter) in enumerate(batches):
        assert on_gpu.is_cuda and torch.equal(on_gpu.cpu(), pattern(index))
        assert torch.equal(on_cpu, pattern(index)) and parameter.is_cuda and parameter.sum() == 3
    del on_gpu, parameter
    print(shmpool.stats().used_bytes)


def test_cuda_tensors_keep_torchs_own_path():
    assert call(receive_cuda_tensors)[0] == "4096\n"
