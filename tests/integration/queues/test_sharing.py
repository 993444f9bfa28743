"""Sharing outside a loader's batches: share_memory_(), process arguments, managers, strangers."""

import copy
import dataclasses
import gc
import os
import pickle
import threading
from multiprocessing.connection import Listener
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.multiprocessing as mp
from torch import nn

import shmpool
from carriers import (
    CHANNELS,
    FORK,
    PATIENCE,
    PIECE,
    Usage,
    batch,
    channel,
    finish,
    flush,
    holds,
    memory_short,
    methods,
    moves_in_place,
    no_file_for_each_tensor,
    open_files,
    receive,
    reuse_free_blocks,
    running,
    send,
    too_large,
)
from support import MIB, call, check_epoch, items, loader, pattern, python


def increment_all(argument, model, ends):
    argument += 1
    model.weight.data += 1
    for end in ends:
        receive(end).add_(1)


@pytest.mark.parametrize("method", methods("forkserver"))
def test_arguments_modules_and_every_channel_write_through(pool, method):
    context = mp.get_context(method)
    argument, model = pattern(1), nn.Linear(4, 4).share_memory()
    expected = model.weight.detach() + 1
    if method == "fork":
        argument.share_memory_()
    readers, writers = zip(*(channel(kind, context) for kind in CHANNELS), strict=True)
    sent = [pattern(10 * number) for number in range(len(CHANNELS))]
    views = [tensor[10:] for tensor in sent]
    with running(increment_all, argument, model, readers, context=context):
        for writer, tensor in zip(writers, sent, strict=True):
            send(writer, tensor)
    assert holds(argument, 2) and torch.equal(model.weight, expected)
    for number, view in enumerate(views):
        assert torch.equal(view, pattern(10 * number + 1)[10:])
    assert shmpool.stats().allocations == 0


def test_sharing_twice_moves_once_and_empty_tensors_share(pool):
    tensor = pattern(1)
    assert not tensor.is_shared()
    address = tensor.share_memory_().data_ptr()
    assert tensor.is_shared() and tensor.share_memory_().data_ptr() == address and holds(tensor, 1)
    assert torch.empty(0).share_memory_().shape == (0,)


def test_copies_of_a_shared_tensor_are_private(pool):
    tensor = pattern(1).share_memory_()
    copies = [tensor.clone(), copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor))]
    tensor += 1
    assert all(holds(each, 1) and not each.is_shared() for each in copies)


def increment_parameters(parameters):
    assert open_files() < 500
    for parameter in parameters:
        parameter.data += 1


@moves_in_place
@pytest.mark.parametrize("method", methods())
def test_model_with_thousands_of_parameters_takes_no_file_for_each(pool, method):
    model = nn.ParameterList(torch.full((4,), float(number)) for number in range(3000))
    with no_file_for_each_tensor():
        model.share_memory()
    finish(increment_parameters, model, context=mp.get_context(method))
    assert [parameter[3].item() for parameter in model] == list(range(1, 3001))


class Rows(torch.utils.data.Dataset):
    def __init__(self, length):
        self.rows = [pattern(index, 64) for index in range(length)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        assert index > 0 or open_files() < 500
        return self.rows[index], index


@moves_in_place
@pytest.mark.parametrize("method", methods("forkserver")[1:])
def test_dataset_of_thousands_of_tensors_reaches_new_workers_with_no_file_for_each(pool, method):
    rows = Rows(3000)
    with no_file_for_each_tensor():
        check_epoch(loader(rows, 500, num_workers=1, multiprocessing_context=method), 3000)


def descend(model, target):
    for _ in range(100):
        model.zero_grad()
        (model.bias[target] - target - 1).square().backward()
        model.bias.data[target] -= 0.1 * model.bias.grad[target]


@pytest.mark.parametrize("method", methods())
def test_hogwild_processes_train_one_model(pool, method):
    model, context = nn.Linear(1, 2).share_memory(), mp.get_context(method)
    with running(descend, model, 0, context=context):
        finish(descend, model, 1, context=context)
    assert model.bias.tolist() == pytest.approx([1, 2], abs=1e-4)


class Epoch:
    def __init__(self):
        self.number = torch.tensor(0).share_memory_()

    def __call__(self, _):
        return self.number.item(), self.number


@pytest.mark.parametrize("method", methods("forkserver"))
def test_persistent_worker_sees_writes_and_a_shared_tensor_is_never_copied(pool, method):
    epoch = Epoch()
    batches = items(epoch, persistent_workers=True, multiprocessing_context=method)
    for number in (1, 2):
        epoch.number.fill_(number)
        [(seen, returned)] = batches
        returned += 10
        assert (seen, epoch.number) == (number, number + 10)


def test_storage_with_a_file_name_is_never_copied(pool):
    tensor, queue = pattern(1), FORK.Queue()
    tensor.untyped_storage()._share_filename_cpu_()
    [returned] = items(lambda _: tensor)
    returned += 1
    with running(lambda: receive(queue).add_(1)):
        queue.put(tensor)
    assert holds(tensor, 3)


def check_when_told(tensors, orders):
    receive(orders)
    assert holds(tensors[0], 1) and holds(tensors[1], 2)


@pytest.mark.parametrize("method", methods("spawn"))
def test_child_holds_its_arguments_after_the_parent_drops_them(pool, method):
    context = mp.get_context(method)
    orders, tensors = context.SimpleQueue(), [pattern(1, PIECE).share_memory_(), batch(2)]
    with running(check_when_told, tensors, orders, context=context):
        tensors.clear()
        others = reuse_free_blocks(), [batch(9) for _ in range(3)]
        orders.put(len(others))


@moves_in_place
@pytest.mark.parametrize("method", methods("spawn")[1:])
def test_arguments_of_a_child_killed_before_it_reads_them_come_back(pool, method):
    usage, context = Usage(), mp.get_context(method)
    with running(check_when_told, [pattern(1, MIB)], None, context=context, status=-9) as child:
        assert usage.bytes() >= MIB
        child.kill()
    del child
    usage.wait_for_return()


def fill_cache(cache, count):
    for index in range(count):
        cache[index] = pattern(index, 64)
    cache[0].add_(5)


@moves_in_place
@pytest.mark.parametrize("method", methods())
def test_manager_dict_caches_thousands_of_samples_with_no_file_for_each(pool, method):
    context = mp.get_context(method)
    with context.Manager() as manager:
        cache = manager.dict()
        finish(fill_cache, cache, 1500, context=context)
        [server] = [child for child in mp.active_children() if "Manager" in child.name]
        assert len(os.listdir(f"/proc/{server.pid}/fd")) < 500
        with no_file_for_each_tensor():
            kept = cache.copy()
        assert holds(cache[1499], 1499)
    reuse_free_blocks()
    assert holds(kept[0], 5) and all(holds(kept[index], index) for index in range(1, 1500))


def test_manager_queue_and_list_write_through(pool):
    with FORK.Manager() as manager:
        queued, listed = pattern(1), batch(5)
        queue, shared = manager.Queue(), manager.list([listed])
        queue.put(queued)
        finish(lambda: (receive(queue).add_(1), shared[0].add_(1)))
        assert holds(queued, 2) and holds(listed, 6)


STRANGER = """
import multiprocessing.connection, sys, torch
multiprocessing.current_process().authkey = bytes.fromhex(sys.argv[2])
with multiprocessing.connection.Client(sys.argv[1]) as connection:
    for tensor in connection.recv():
        tensor += 1
    connection.send(torch.arange(5))
    connection.recv()
print(torch.multiprocessing.get_sharing_strategy())
"""


def test_unrelated_process_with_the_pool_off_shares_over_a_listener(pool):
    tensors, replies = [pattern(1), batch(5)], []

    def serve():
        with listener.accept() as connection:
            connection.send(tensors)
            replies.append(connection.recv())
            connection.send("done")

    with Listener() as listener:
        threading.Thread(target=serve, daemon=True).start()
        key = mp.current_process().authkey.hex()
        assert python("-c", STRANGER, listener.address, key) == ("file_descriptor\n", "")
    assert holds(tensors[0], 2) and holds(tensors[1], 6) and replies[0].tolist() == [0, 1, 2, 3, 4]


def test_bare_pickle_is_held_by_its_living_sender(pool):
    reader, writer = FORK.Pipe()
    kept = pattern(1)

    def load():
        shared, dropped = pickle.loads(reader.recv_bytes())
        shared += 1
        assert holds(dropped, 7)

    with running(load):
        message = ForkingPickler.dumps([kept, pattern(7, PIECE)])
        others = reuse_free_blocks()
        writer.send_bytes(message)
    assert holds(kept, 2) and all((other == -1).all() for other in others)


@pytest.mark.parametrize("route", ["bare pickle", "pipe"])
def test_handle_read_twice_never_gives_another_tensors_bytes(pool, route):
    reader, writer = FORK.Pipe()

    def pickled(tensor):
        if route == "bare pickle":
            return bytes(ForkingPickler.dumps(tensor))
        writer.send(tensor)
        return reader.recv_bytes()

    message = pickled(pattern(1, PIECE))
    assert holds(pickle.loads(message), 1)
    gc.collect()
    others = [pickled(pattern(index, PIECE)) for index in range(2, 20)]
    try:
        again = pickle.loads(message)
    except (RuntimeError, OSError, EOFError):
        again = None
    assert again is None or holds(again, 1)
    assert all(holds(pickle.loads(other), index) for index, other in enumerate(others, 2))


def test_shared_batch_stays_where_it_is(pool):
    tensor = batch(1)
    address, array, usage = tensor.data_ptr(), tensor.numpy(), Usage()
    assert tensor.share_memory_().data_ptr() == address and tensor.is_shared()
    tensor += 1
    assert holds(torch.from_numpy(array), 2) and usage.bytes() == 0


@moves_in_place
def test_stats_count_batches_and_other_sharing_apart(no_pool_yet):
    shmpool.enable(size="1MiB", max_size="1MiB")
    usage = Usage()
    tensor = pattern(1, 4 * MIB).share_memory_()
    assert dataclasses.astuple(shmpool.stats())[:5] == (MIB, 0, 0, 0, 0)
    assert (usage.bytes(), usage.blocks()) == (4 * MIB, 1)
    assert shmpool.stats().shared_reserved_bytes >= shmpool.stats().shared_used_bytes
    kept = batch(2)
    assert (shmpool.stats().used_bytes, shmpool.stats().live_blocks) == (PIECE, 1)
    assert holds(tensor, 1) and holds(kept, 2)
    del tensor
    usage.wait_for_return()


def test_sharing_when_memory_is_short_raises_and_leaves_the_tensor_whole(machine, pool):
    tensor = too_large().fill_(3)
    with memory_short(machine), pytest.raises(shmpool.OutOfSharedMemoryError, match="memory"):
        tensor.share_memory_()
    assert not tensor.is_shared() and (tensor == 3).all()
    assert tensor.share_memory_().is_shared() and (tensor == 3).all()


def test_process_whose_arguments_do_not_fit_does_not_start(machine, pool):
    child = mp.get_context("spawn").Process(target=len, args=(too_large(),))
    with memory_short(machine), pytest.raises(shmpool.OutOfSharedMemoryError):
        child.start()
    assert child.pid is None


def test_shared_tensors_and_unread_messages_survive_disable(pool):
    shared, queue = pattern(1).share_memory_(), FORK.SimpleQueue()
    queue.put(pattern(5))
    shmpool.disable()
    shmpool.trim()
    assert holds(receive(queue), 5)
    address, usage, later = shared.data_ptr(), Usage(), pattern(8, PIECE)
    with running(lambda: [tensor.add_(1) for tensor in receive(queue)]):
        queue.put([shared, later])
    assert holds(shared, 2) and shared.data_ptr() == address
    assert holds(later, 9) and usage.bytes() < PIECE


def test_script_that_unregisters_torchs_reducers_sends_by_value(pool):
    with mock.patch.dict(ForkingPickler._extra_reducers) as reducers:
        for kind in [kind for kind in reducers if kind.__module__.startswith("torch")]:
            del reducers[kind]
        for kind in CHANNELS:
            (reader, writer), tensor = channel(kind), pattern(1)
            send(writer, tensor)
            arrived = receive(reader).add_(1)
            assert holds(arrived, 2) and holds(tensor, 1) and not tensor.is_shared()


@moves_in_place
def test_script_that_registers_torchs_reducers_again_keeps_the_pool(pool):
    with mock.patch.dict(ForkingPickler._extra_reducers):
        mp.reductions.init_reductions()
        queue, tensor = FORK.Queue(), batch(1)
        address = tensor.data_ptr()
        finish(lambda: queue.put([pattern(5), tensor]))
        made, returned = receive(queue)
    returned += 1
    assert holds(made, 5) and holds(tensor, 2) and tensor.data_ptr() == address


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.split(maxsplit=5)[-1]
    raise AssertionError("the tensor is not mapped")


def share_under_file_system():
    assert shmpool.stats().shared_reserved_bytes == 0
    mp.set_sharing_strategy("file_system")
    shared, queued, loaded = pattern(1, PIECE).share_memory_(), pattern(3, PIECE), batch(5)
    address, queue = loaded.data_ptr(), FORK.Queue()
    with running(lambda: [tensor.add_(1) for tensor in receive(queue)]):
        queue.put([shared, queued, loaded])
    assert holds(shared, 2) and holds(queued, 4) and holds(loaded, 6)
    assert all(file_behind(tensor).startswith("/dev/shm/torch_") for tensor in (shared, queued))
    assert loaded.data_ptr() == address and shmpool.stats().used_bytes == PIECE
    assert shmpool.stats().shared_used_bytes < PIECE


def test_variable_with_file_system_pools_batches_and_nothing_else():
    assert call(share_under_file_system, env={"SHMPOOL": "1"}) == ("", "")


def rank_with_a_pool_of_its_own(from_parent, queue, orders):
    assert holds(from_parent, 1) and shmpool.stats().used_bytes == 0
    shmpool.enable(size="2MiB", max_size="2MiB")
    queue.put(batch(2))
    receive(orders)
    # The block that the parent now holds is in this rank's pool.
    assert dataclasses.astuple(shmpool.stats())[:2] == (2 * MIB, PIECE)
    queue.put(batch(3))


@pytest.mark.parametrize("method", methods("spawn")[1:])
def test_ranks_batches_outlive_it_once_its_pool_is_attached(pool, method):
    context = mp.get_context(method)
    queue, orders, mine = context.Queue(), context.Queue(), batch(1)
    with running(rank_with_a_pool_of_its_own, mine, queue, orders, context=context):
        first = receive(queue)
        orders.put("go on")
    assert holds(receive(queue), 3) and holds(first, 2)
    assert dataclasses.astuple(shmpool.stats())[:2] == (4 * MIB, PIECE)


def rank_that_leaves(queue):
    queue.put(batch(2))
    queue.put("next")
    flush(queue)


@pytest.mark.parametrize("method", methods("forkserver")[1:])
def test_batch_of_a_dead_rank_whose_pool_is_not_attached_raises_from_get(pool, method):
    context = mp.get_context(method)
    queue = context.Queue()
    finish(rank_that_leaves, queue, context=context)
    with pytest.raises(RuntimeError, match="shmpool"):
        queue.get(timeout=PATIENCE)
    assert receive(queue) == "next"


def increment_on_the_gpu(queue):
    tensor = receive(queue)
    assert tensor.is_cuda
    tensor += 1
    torch.cuda.synchronize()


def share_on_the_gpu():
    context = mp.get_context("spawn")
    tensor, queue = pattern(1, MIB).cuda(), context.Queue()
    with running(increment_on_the_gpu, queue, context=context):
        queue.put(tensor)
    assert holds(tensor.cpu(), 2) and shmpool.stats().shared_used_bytes < MIB


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensor_keeps_torchs_ipc():
    call(share_on_the_gpu, env={"SHMPOOL": "1"})


@moves_in_place
def test_message_whose_blocks_alternate_between_two_pools_arrives_whole(pool):
    samples = items(lambda number: torch.full((64,), float(number)), 100, num_workers=1)
    from_loader = list(samples)
    shared = [torch.full((64,), -1.0 - number).share_memory_() for number in range(100)]
    assert shmpool.stats().live_blocks >= 100 and shmpool.stats().shared_live_blocks >= 100
    expected = [each.clone() for each in (*from_loader, *shared)]
    queue = FORK.SimpleQueue()

    def add_one_to_each():
        for pair in queue.get():
            for each in pair:
                each.add_(1)

    with running(add_one_to_each):
        queue.put(list(zip(from_loader, shared, strict=True)))
    for each, before in zip((*from_loader, *shared), expected, strict=True):
        assert torch.equal(each, before + 1)
