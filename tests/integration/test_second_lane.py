"""Outside a loader's batches, sharing writes through as it does in stock torch."""

import pytest
import torch
import torch.multiprocessing as mp

import shmpool
from support import START_METHODS, items, pattern

pytestmark = pytest.mark.usefixtures("pool")


def increment(argument, queue):
    argument += 1
    queue.get().add_(1)


@pytest.mark.parametrize("method", START_METHODS)
def test_arguments_and_queued_tensors_write_through(method):
    context = mp.get_context(method)
    argument, queued, queue = pattern(1), pattern(5), context.Queue()
    view = queued[10:]
    if method == "fork":
        argument.share_memory_()
    child = context.Process(target=increment, args=(argument, queue))
    child.start()
    queue.put(queued)
    child.join()
    assert torch.equal(argument, pattern(2)) and torch.equal(view, pattern(6)[10:])
    assert shmpool.stats().allocations == 0


class Epoch:
    def __init__(self):
        self.number = torch.tensor(0).share_memory_()

    def __call__(self, _):
        return self.number.item(), self.number


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_persistent_worker_sees_writes_and_a_shared_tensor_is_never_copied(method):
    epoch = Epoch()
    batches = items(epoch, persistent_workers=True, multiprocessing_context=method)
    for number in (1, 2):
        epoch.number.fill_(number)
        [(seen, returned)] = batches
        returned += 10
        assert (seen, epoch.number) == (number, number + 10)


def test_storage_with_a_file_name_is_never_copied():
    tensor = pattern(1)
    tensor.untyped_storage()._share_filename_cpu_()
    [returned] = items(lambda _: tensor)
    returned += 1
    assert torch.equal(tensor, pattern(2))


def test_sharing_twice_moves_once_and_empty_tensors_share():
    tensor = pattern(1).share_memory_()
    assert tensor.data_ptr() == tensor.share_memory_().data_ptr()
    assert torch.empty(0).share_memory_().shape == (0,)
