"""A block is not reused while anyone can still read it."""

import copy
import gc
import io
import multiprocessing
import os
import random
import signal
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import shmpool
from support import Numbered, call, check, check_epoch, churn, items, loader, pattern, wait_until

pytestmark = pytest.mark.usefixtures("pool")
FORK = multiprocessing.get_context("fork")


def received():
    [batch] = items(lambda _: pattern(7, 8192))
    return batch


def through_autograd(batch):
    weight = torch.ones(len(batch), dtype=torch.float64, requires_grad=True)
    loss = (weight * batch).sum()
    return lambda: torch.autograd.grad(loss, weight)[0].int()


def through_storage(batch):
    storage = batch.untyped_storage()
    return lambda: torch.empty(0, dtype=torch.int32).set_(storage)


def through_dlpack(batch):
    capsule = torch.utils.dlpack.to_dlpack(batch)
    return lambda: torch.from_dlpack(capsule)


def through_numpy_after_a_move(batch):
    def collect_the_storage_object():
        cycle = [batch.untyped_storage()]
        cycle.append(cycle)
        del cycle
        gc.collect()

    array = batch.numpy()
    collect_the_storage_object()
    batch.untyped_storage()._share_fd_cpu_()  # only this private call still moves it
    batch.zero_()
    collect_the_storage_object()
    return lambda: torch.from_numpy(array)


def through_numpy_after_a_second_queue(batch):
    array, queue = batch.numpy(), FORK.SimpleQueue()
    queue.put(batch)
    assert torch.equal(queue.get(), pattern(7, 8192))
    return lambda: torch.from_numpy(array)


def after_saving(batch):
    torch.save(batch, io.BytesIO())
    return batch.clone


def after_a_deep_copy_is_overwritten(batch):
    copy.deepcopy(batch).zero_()
    return batch.clone


def after_disable(batch):
    shmpool.disable()
    shmpool.enable()
    return batch.clone


KEEPERS = {
    "view": lambda batch: batch.view(2, -1).flatten,
    "detach": lambda batch: batch.detach().clone,
    "numpy": lambda batch: batch.numpy().copy,
    "numpy dlpack": lambda batch: np.from_dlpack(batch).copy,
    "dlpack": through_dlpack,
    "storage": through_storage,
    "autograd": through_autograd,
    "share_memory_": lambda batch: batch.share_memory_().clone,
    "numpy after a move": through_numpy_after_a_move,
    "numpy after a second queue": through_numpy_after_a_second_queue,
    "torch.save": after_saving,
    "deepcopy": after_a_deep_copy_is_overwritten,
    "disable": after_disable,
}


@pytest.mark.parametrize("name", KEEPERS)
def test_batch_survives_reuse_when_kept_through(name):
    read = KEEPERS[name](received())
    gc.collect()
    churn()
    assert torch.equal(torch.as_tensor(read()), pattern(7, 8192))
    del read
    gc.collect()
    assert shmpool.stats().used_bytes == 0


def test_batch_kept_only_by_a_forked_child_survives_reuse():
    kept, reused = [received()], FORK.Event()

    def read_later():
        reused.wait()
        assert np.array_equal(kept[0], pattern(7, 8192))

    child = FORK.Process(target=read_later)
    child.start()
    kept.clear()
    churn()
    reused.set()
    child.join()
    assert child.exitcode == 0 and shmpool.stats().used_bytes == 0


def test_batch_that_a_child_drops_survives_in_the_parent():
    kept = [received()]
    child = FORK.Process(target=kept.clear)
    child.start()
    child.join()
    churn()
    assert child.exitcode == 0 and torch.equal(kept[0], pattern(7, 8192))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_batch_kept_only_by_a_later_loaders_workers_survives_reuse(method):
    dataset = TensorDataset(*next(iter(loader(Numbered(16), 16))))
    later = loader(dataset, persistent_workers=True, multiprocessing_context=method)
    check_epoch(later, 16)
    dataset.tensors = torch.empty(16), torch.empty(16)
    churn(32768)
    check_epoch(later, 16)


def test_share_memory_leaves_a_batch_where_it_is():
    batch = received()
    address = batch.data_ptr()
    assert batch.share_memory_().data_ptr() == address


def test_unread_message_survives_its_sender_and_reuse():
    kept, (reader, writer) = [received()], FORK.Pipe(duplex=False)
    sender = FORK.Process(target=lambda: writer.send(kept[0]))
    sender.start()
    sender.join()
    kept.clear()
    assert shmpool.stats().used_bytes == 8192  # asking takes back whatever is not held
    churn()
    assert torch.equal(reader.recv(), pattern(7, 8192))


def test_unread_batch_survives_its_worker_and_reuse():
    batches = iter(items(lambda _: pattern(7, 8192)))
    wait_until(lambda: batches._data_queue.has_records())
    batches._workers[0].kill()
    batches._workers[0].join()
    churn()
    assert torch.equal(next(batches), pattern(7, 8192))


def test_handle_read_twice_is_an_error_even_when_its_block_is_in_flight_again():
    first = ForkingPickler.dumps(received())
    address = ForkingPickler.loads(first).data_ptr()
    [batch] = items(lambda _: pattern(8, 8192))
    assert batch.data_ptr() == address
    later = ForkingPickler.dumps(batch)
    del batch
    with pytest.raises(RuntimeError, match="read before"):
        ForkingPickler.loads(first)
    assert torch.equal(ForkingPickler.loads(later), pattern(8, 8192))


def tick(_=None):
    signal.signal(signal.SIGALRM, lambda *_: shmpool.stats())
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)


def load_under_a_timer():
    tick()
    shmpool.enable(size="256MiB")
    shmpool.enable(size=0)
    check_epoch(list(loader(Numbered(2000, 65536), worker_init_fn=tick)), 2000)
    signal.setitimer(signal.ITIMER_REAL, 0)
    print("intact")


def test_timer_signal_at_1_khz_disturbs_nothing():
    assert call(load_under_a_timer)[0] == "intact\n"


def interrupt_at_random(persistent):
    """Ctrl-C, as a terminal sends it to all; or as a notebook might, to the trainer alone."""
    shmpool.enable()
    trainer, chance, kept, armed = os.getpid(), random.Random(0), [], False

    def interrupt(*_):
        if armed and os.getpid() == trainer:
            for worker in [] if persistent else multiprocessing.active_children():
                os.kill(worker.pid, signal.SIGINT)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    source = loader(Numbered(2000), persistent_workers=persistent, multiprocessing_context="fork")
    for _ in range(rounds := 600 if persistent else 60):
        batches = iter(source)
        kept.append(next(batches))
        next(batches)
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, 0.01))
            for batch in batches:
                check(batch)
        except KeyboardInterrupt:
            pass
        armed = False
        batch = batches = None
    check_epoch(source, 2000)
    assert [check(batch) for batch in kept] == [[0, 1]] * rounds
    del kept, source
    gc.collect()
    print(shmpool.stats().used_bytes)


@pytest.mark.parametrize("persistent", [pytest.param(False, marks=pytest.mark.long), True])
def test_ctrl_c_at_any_point_leaves_batches_intact_and_no_leak(persistent):
    assert call(interrupt_at_random, persistent)[0] == "0\n"
