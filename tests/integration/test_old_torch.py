"""Before torch 2.12, a private tensor moves into the pool only if nothing else sees its storage."""

import multiprocessing

import pytest
import torch

import shmpool
from shmpool._torch import MOVES_ONLY_IF_UNSEEN
from support import pattern

pytestmark = [
    pytest.mark.usefixtures("pool"),
    pytest.mark.skipif(not MOVES_ONLY_IF_UNSEEN, reason="this torch moves storages another way"),
]
FORK = multiprocessing.get_context("fork")


def add_one_in_a_child(tensor):
    queue = FORK.SimpleQueue()
    child = FORK.Process(target=lambda: queue.get().add_(1))
    child.start()
    queue.put(tensor)
    child.join()


def test_lone_tensors_and_parameters_go_through_the_pool_and_write_through():
    before, tensor, model = shmpool.stats().shared_live_blocks, pattern(1), torch.nn.Linear(3, 3)
    weight = model.weight.detach().clone()
    add_one_in_a_child(tensor)
    model.share_memory()
    assert shmpool.stats().shared_live_blocks == before + 3
    assert torch.equal(tensor, pattern(2)) and torch.equal(model.weight, weight)
    assert model.weight.is_shared() and model.weight.requires_grad


@pytest.mark.parametrize("see", [torch.Tensor.detach, torch.Tensor.untyped_storage])
def test_tensor_whose_storage_something_else_sees_takes_torchs_way(see):
    before, tensor = shmpool.stats().shared_live_blocks, pattern(1)
    other = see(tensor)
    add_one_in_a_child(tensor)
    assert shmpool.stats().shared_live_blocks == before
    assert other.data_ptr() == tensor.data_ptr() and torch.equal(tensor, pattern(2))
