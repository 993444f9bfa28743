"""Tensors on queues and pipes: what they cost, how long they last, and stock's meaning."""

import contextlib
import multiprocessing.queues
import os
import queue as threads_queue
import resource
import signal
import sys
import threading

import numpy as np
import pytest
import torch
import torch.multiprocessing as mp
import torch.multiprocessing.queue
from joblib.externals.loky.backend.queues import Queue as LokyQueue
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
    die,
    finish,
    flush,
    holds,
    memory_short,
    methods,
    moves_in_place,
    no_file_for_each_tensor,
    receive,
    reuse_free_blocks,
    running,
    send,
    too_large,
)
from support import MIB, Unloadable, call, churn, pattern, wait_until

every_channel = pytest.mark.parametrize("kind", CHANNELS)


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def send_numbered(end, messages, each):
    for first in range(0, messages * each, each):
        send(end, [torch.full((4,), number) for number in range(first, first + each)])


@moves_in_place
@every_channel
def test_kept_tensors_take_no_file_each(pool, kind):
    reader, writer = channel(kind)
    with running(send_numbered, writer, 200, 1), no_file_for_each_tensor():
        kept = [receive(reader)[0] for _ in range(200)]
    assert torch.stack(kept)[:, 3].tolist() == list(range(200))


@moves_in_place
def test_50_000_tensors_from_a_queue_are_kept_under_1024_descriptors(pool, few_descriptors):
    queue = FORK.Queue()
    with running(send_numbered, queue, 1000, 50):
        with no_file_for_each_tensor():
            kept = receive(queue)
        kept += [tensor for _ in range(999) for tensor in receive(queue)]
    assert torch.stack(kept)[:, 3].tolist() == list(range(50_000))


def send_and_end(ends, killed):
    for number, end in enumerate(ends):
        send(end, pattern(number, PIECE))
        flush(end)
    if killed:
        die()


@pytest.mark.parametrize(
    ("method", "killed"),
    [
        ("fork", False),
        ("fork", True),
        ("spawn", True),
        pytest.param("forkserver", False, marks=pytest.mark.long),
        pytest.param("spawn", False, marks=pytest.mark.long),
        pytest.param("forkserver", True, marks=pytest.mark.long),
    ],
)
@moves_in_place
def test_message_on_every_channel_outlives_its_sender(pool, method, killed):
    context = mp.get_context(method)
    readers, writers = zip(*(channel(kind, context) for kind in CHANNELS), strict=True)
    finish(send_and_end, writers, killed, context=context, status=-signal.SIGKILL * killed)
    others = reuse_free_blocks()
    assert all(holds(receive(reader), number) for number, reader in enumerate(readers))
    assert all((other == -1).all() for other in others)


@every_channel
def test_batch_outlives_the_child_that_sent_it(pool, kind):
    (reader, writer), kept = channel(kind), [batch(1)]
    finish(lambda: send(writer, kept[0]))
    kept.clear()
    churn(PIECE // 2)
    assert holds(receive(reader), 1)


def relay(readers, writers):
    for reader, writer in zip(readers, writers, strict=True):
        send(writer, receive(reader).add_(10))


@moves_in_place
@pytest.mark.parametrize("method", methods())
def test_message_outlives_its_sender_and_a_relay(pool, method):
    context = mp.get_context(method)
    middle, writers = zip(*(channel(kind, context) for kind in CHANNELS), strict=True)
    readers, onward = zip(*(channel(kind, context) for kind in CHANNELS), strict=True)
    finish(send_and_end, writers, False, context=context)
    finish(relay, middle, onward, context=context)
    reuse_free_blocks()
    assert all(holds(receive(reader), number) for number, reader in enumerate(readers, 10))


def read_through_a_sent_end(queue, orders):
    reader, reply = receive(queue), receive(queue)
    orders.send("got them")
    receive(orders)
    reply.send(receive(reader).add_(1))


@moves_in_place
@pytest.mark.parametrize("method", methods("spawn"))
def test_end_sent_through_a_queue_brings_its_unread_messages(pool, method):
    context = mp.get_context(method)
    queue, (orders, theirs) = context.SimpleQueue(), context.Pipe()
    with running(read_through_a_sent_end, queue, theirs, context=context):
        (reader, writer), (replies, reply) = context.Pipe(False), context.Pipe(False)
        writer.send(pattern(1, PIECE))
        for end in (reader, reply):
            queue.put(end)
        for end in (reader, writer, reply):
            end.close()
        reuse_free_blocks()
        receive(orders)
        reuse_free_blocks()
        orders.send("read")
    reuse_free_blocks()
    assert holds(receive(replies), 2)


def test_pipe_made_before_the_pool_was_on_works_while_the_sender_lives(no_pool_yet):
    (mine, theirs), queue = FORK.Pipe(), FORK.Queue()
    shmpool.enable(size="4MiB")

    def answer():
        queue.put(receive(theirs).add_(1))
        theirs.send(pattern(7))
        receive(theirs)

    tensor = pattern(1)
    with running(answer):
        mine.send(tensor)
        assert holds(receive(queue), 2) and holds(receive(mine), 7) and holds(tensor, 2)
        mine.send("done")


@moves_in_place
@every_channel
def test_unread_messages_come_back_when_the_channel_is_dropped(pool, kind):
    usage, ends = Usage(), list(channel(kind))
    finish(lambda: [send(ends[1], pattern(index, PIECE)) for index in range(4)])
    assert usage.bytes() >= 4 * PIECE
    ends.clear()
    usage.wait_for_return()


@every_channel
def test_unread_batch_comes_back_when_the_channel_is_dropped(pool, kind):
    ends = list(channel(kind))
    send(ends[1], batch(1))
    assert shmpool.stats().used_bytes == PIECE
    ends.clear()
    wait_until(lambda: shmpool.stats().used_bytes == 0)


@moves_in_place
def test_read_and_unread_messages_come_back_when_the_only_reader_is_killed(pool):
    usage, (reader, writer) = Usage(), FORK.Pipe()

    def read_one():
        kept = receive(reader)
        reader.send(holds(kept, 0))
        signal.pause()

    with running(read_one, status=-signal.SIGKILL) as child:
        reader.close()
        for index in range(4):
            writer.send(pattern(index, PIECE))
        assert receive(writer) and usage.bytes() >= 4 * PIECE
        writer.close()
        child.kill()
    usage.wait_for_return()


@moves_in_place
def test_loop_that_abandons_channels_does_not_grow(pool):
    def abandon(rounds):
        for number in range(rounds):
            _, writer = ends = channel(CHANNELS[number % len(CHANNELS)])
            send(writer, pattern(number, MIB))
            flush(ends[1])

    usage = Usage()
    # There is no call to stats() or trim() in the loop, since a program would make none.
    abandon(400)
    assert shmpool.stats().shared_reserved_bytes <= usage.start.shared_reserved_bytes + 128 * MIB
    usage.wait_for_return()
    assert usage.blocks() < 10


@every_channel
def test_batch_goes_to_many_processes_many_times_and_never_moves(pool, kind):
    (reader, writer), orders = channel(kind), FORK.SimpleQueue()
    kept = [batch(0)]
    address, array, allocations = kept[0].data_ptr(), kept[0].numpy(), shmpool.stats().allocations
    usage = Usage()

    def forked_earlier():
        receive(orders)
        assert holds(kept[0], 6)

    with running(forked_earlier):
        for _ in range(6):
            send(writer, kept[0])
        for _ in range(3):
            finish(lambda: [receive(reader).add_(1) for _ in range(2)])
        orders.put("look")
    assert kept[0].data_ptr() == address and holds(torch.from_numpy(array), 6)
    assert usage.bytes() < PIECE and shmpool.stats().allocations == allocations


@pytest.mark.parametrize("origin", ["batch", "shared"])
def test_no_write_made_just_after_put_is_lost(pool, origin):
    tensor = batch(0, 8 * MIB) if origin == "batch" else pattern(0, 8 * MIB).share_memory_()
    queue = FORK.Queue()
    queue.put(tensor)
    for _ in range(30):
        tensor += 1
    assert holds(tensor, 30) and holds(receive(queue), 30)


@every_channel
def test_views_in_separate_messages_arrive_as_one_storage(pool, kind):
    (reader, writer), orders = channel(kind), FORK.SimpleQueue()

    def send_views():
        whole = pattern(1)
        send(writer, whole[:600])
        send(writer, whole[500:].view(-1, 2).t())
        receive(orders)
        assert whole[500] == -5

    with running(send_views):
        head, tail = receive(reader), receive(reader)
        assert head.untyped_storage()._cdata == tail.untyped_storage()._cdata
        assert (tail.storage_offset(), tail.stride()) == (500, (1, 2))
        head[500] = -5
        assert tail[0, 0] == -5 and torch.equal(head[:500], pattern(1)[:500])
        orders.put("look")


class Tagged(torch.Tensor):
    pass


def tagged():
    tensor = torch.arange(4.0).as_subclass(Tagged)
    tensor.tag = "kept"
    return tensor


KINDS = {
    "scalar": lambda: torch.tensor(3.5),
    "empty": lambda: torch.empty(0, 3),
    "empty view": lambda: torch.arange(6)[3:3],
    "bfloat16": lambda: torch.arange(5, dtype=torch.bfloat16),
    "bool": lambda: torch.arange(5) > 2,
    "expanded": lambda: torch.arange(3).expand(4, 3),
    "strided": lambda: torch.arange(24).view(4, 6)[1:, ::2],
    "channels last": lambda: (
        torch.arange(24).view(1, 2, 3, 4).to(memory_format=torch.channels_last)
    ),
    "from numpy": lambda: torch.from_numpy(np.arange(7)),
    "conjugate": lambda: torch.tensor([1 + 2j, 3 - 4j]).conj(),
    "negative": lambda: torch.tensor([1 + 2j, 3 - 4j]).conj().imag,
    "leaf with grad": lambda: torch.arange(3.0).requires_grad_(),
    "parameter": lambda: nn.Parameter(torch.arange(3.0)),
    "frozen parameter": lambda: nn.Parameter(torch.arange(3.0), requires_grad=False),
    "subclass": tagged,
    "sparse coo": lambda: torch.eye(3).to_sparse(),
    "sparse csr": lambda: torch.eye(3).to_sparse_csr(),
    "meta": lambda: torch.empty(2, 3, device="meta"),
}


def described(tensor):
    values = None if tensor.is_meta else tensor.detach().to_dense().resolve_conj().tolist()
    strides = tensor.stride() if tensor.layout == torch.strided and tensor.numel() > 2 else None
    kind = type(tensor), tensor.dtype, tensor.layout, tensor.device, tensor.requires_grad
    return kind, tensor.shape, strides, values, getattr(tensor, "tag", None)


def sent_by_a_child(make):
    queue, orders = FORK.Queue(), FORK.SimpleQueue()
    with running(lambda: (queue.put(make()), receive(orders))):
        arrived = receive(queue)
        orders.put("done")
    return arrived


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", KINDS)
def test_kind_of_tensor_arrives_as_it_was_sent(pool, name):
    assert described(sent_by_a_child(KINDS[name])) == described(KINDS[name]())


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_raw_storages_arrive_on_the_same_bytes_as_their_tensor(pool):
    def parts():
        tensor = torch.arange(4, dtype=torch.uint8)
        return tensor, tensor.untyped_storage(), tensor.storage(), torch.UntypedStorage(0)

    tensor, untyped, typed, empty = sent_by_a_child(parts)
    tensor += 1
    assert type(untyped) is torch.UntypedStorage and typed.dtype == torch.uint8
    assert untyped.tolist() == typed.tolist() == [1, 2, 3, 4] and empty.nbytes() == 0


def test_tensor_inside_a_graph_is_refused_as_on_stock(pool):
    _, writer = FORK.Pipe()
    with pytest.raises(RuntimeError, match="non-leaf tensor"):
        writer.send(torch.ones(2, requires_grad=True) * 2)


@every_channel
def test_send_or_get_raises_when_memory_is_short_and_the_channel_stays_usable(machine, pool, kind):
    (reader, writer), large = channel(kind), too_large().fill_(3)
    send(writer, pattern(1))
    assert holds(receive(reader), 1)
    with memory_short(machine):
        with pytest.raises(shmpool.OutOfSharedMemoryError):
            send(writer, large)
            assert isinstance(writer, multiprocessing.queues.Queue)
            receive(reader)
        send(writer, "plain")
        assert receive(reader) == "plain"
    send(writer, large)
    assert (receive(reader) == 3).all()


def test_refused_item_keeps_no_place_in_the_queue_and_no_block(machine, pool):
    queue, usage = FORK.Queue(1), Usage()
    with memory_short(machine), pytest.raises(shmpool.OutOfSharedMemoryError):
        queue.put([pattern(1, PIECE).share_memory_(), too_large()])
        receive(queue)
    usage.wait_for_return()
    queue.put_nowait(pattern(2))
    assert holds(receive(queue), 2)


class Reporting(multiprocessing.queues.Queue):
    def __init__(self, maxsize):
        super().__init__(maxsize, ctx=FORK)
        self.errors = threads_queue.Queue()

    def _on_queue_feeder_error(self, error, item):
        self.errors.put((type(error), item[0]))


def test_other_pickling_errors_go_to_the_feeders_hook(pool):
    queue, usage = Reporting(1), Usage()
    queue.put(["first", batch(1), threading.Lock()])
    assert queue.errors.get(timeout=PATIENCE) == (TypeError, "first")
    queue.put(pattern(2), timeout=PATIENCE)
    assert holds(receive(queue), 2)
    usage.wait_for_return()
    wait_until(lambda: shmpool.stats().used_bytes == 0)


@moves_in_place
def test_message_that_cannot_be_unpickled_raises_and_gives_its_blocks_back(pool):
    usage, queue = Usage(), FORK.Queue()
    finish(lambda end: end.put([pattern(1, PIECE), Unloadable(), pattern(2, PIECE)]), queue)
    with pytest.raises(ValueError, match="not a number"):
        receive(queue)
    del queue
    usage.wait_for_return()


def test_full_queue_refuses_without_keeping_the_item(pool):
    queue, usage = FORK.Queue(2), Usage()
    for index in range(2):
        queue.put_nowait(pattern(index, 64))
    assert queue.full() and queue.qsize() == 2
    with pytest.raises(threads_queue.Full):
        queue.put_nowait(pattern(8, PIECE))
    with pytest.raises(threads_queue.Full):
        queue.put(pattern(9, PIECE), timeout=0.01)
    usage.wait_for_return()
    assert holds(receive(queue), 0) and holds(receive(queue), 1)
    with pytest.raises(threads_queue.Empty):
        queue.get(timeout=0.01)


def test_closed_queue_refuses_and_still_delivers_what_was_put(pool):
    queue = FORK.Queue()

    def read():
        for index in range(20):
            tensor, _ = receive(queue)
            assert holds(tensor, index)

    with running(read):
        for index in range(20):
            queue.put((pattern(index), bytes(PIECE)))
        queue.close()
        with pytest.raises(ValueError, match="closed"):
            queue.put(pattern(1))
        with pytest.raises(ValueError, match="closed"):
            queue.get()
        queue.join_thread()


def test_join_waits_for_every_task_done(pool):
    queue, tensors = FORK.JoinableQueue(), [pattern(index) for index in range(5)]

    def work():
        for _ in range(5):
            receive(queue).add_(10)
            queue.task_done()

    with running(work):
        for tensor in tensors:
            queue.put(tensor)
        queue.join()
        assert all(holds(tensor, index) for index, tensor in enumerate(tensors, 10))
    with pytest.raises(ValueError, match="too many times"):
        queue.task_done()


def test_put_never_waits_for_a_reader_and_a_backlog_keeps_its_order(pool):
    queue = FORK.Queue()

    def put(index):
        # Some items are larger than the pipe, and some have no tensor.
        queue.put((index, pattern(index, 64) if index % 3 else None, bytes(index % 7 * 20_000)))

    for index in range(150):
        put(index)
    for index in range(300):
        number, tensor, padding = receive(queue)
        assert (number, len(padding)) == (index, index % 7 * 20_000)
        assert holds(tensor, index) if index % 3 else tensor is None
        if index < 150:
            put(150 + index)


@moves_in_place
def test_threads_in_several_processes_put_without_mixing_their_messages(pool):
    queue = FORK.Queue(8)

    def put(sender):
        for index in range(100):
            queue.put((sender, pattern(1000 * sender + index), bytes(index % 5 * 3000)))

    def put_on_two_threads(first):
        other = threading.Thread(target=put, args=(first + 1,))
        other.start()
        put(first)
        other.join()

    counts = [0] * 4
    with running(put_on_two_threads, 0), running(put_on_two_threads, 2):
        for _ in range(400):
            sender, tensor, _ = receive(queue)
            assert holds(tensor, 1000 * sender + counts[sender])
            counts[sender] += 1


@pytest.mark.parametrize("subclass", [LokyQueue, torch.multiprocessing.queue.Queue])
def test_queue_subclass_with_its_own_feeder_or_ends_delivers(pool, subclass):
    there, back = subclass(ctx=FORK), subclass(ctx=FORK)

    def answer():
        back.put({"sum": sum(receive(there))})
        receive(there)

    with running(answer):
        there.put([pattern(1, PIECE), batch(2)])
        assert torch.equal(receive(back)["sum"], pattern(1, PIECE) + pattern(2, PIECE))
        there.put("done")


@moves_in_place
@every_channel
def test_forked_child_sends_a_large_tensor_after_a_parallel_operation(pool, kind):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        large, (reader, writer) = pattern(1, 8 * MIB), channel(kind)
        with running(lambda: send(writer, large)):
            assert holds(receive(reader), 1)
    finally:
        torch.set_num_threads(threads)


def exit_with_a_backlog():
    """Each forked child goes through the interpreter's whole exit, at another moment."""
    for number in range(12):
        if pid := os.fork():
            assert os.waitpid(pid, 0)[1] == 0
        else:
            leave_a_backlog(1 << (10 + number))


def leave_a_backlog(size):
    queue = FORK.Queue()
    queue.cancel_join_thread()
    if os.fork() == 0:
        queue._writer.close()
        with contextlib.suppress(EOFError):
            while True:
                queue._reader.recv_bytes()
        os._exit(0)
    for item in [[torch.empty(size, dtype=torch.uint8) for _ in range(50)] for _ in range(10)]:
        queue.put(item)
    sys.setswitchinterval(1e-5)
    sys.exit()


@moves_in_place
def test_interpreter_exits_cleanly_while_its_feeder_has_a_backlog_of_tensors():
    assert call(exit_with_a_backlog, env={"SHMPOOL": "1"}) == ("", "")


def test_put_is_stocks_own(pool):
    for kind in (multiprocessing.queues.Queue, multiprocessing.queues.JoinableQueue):
        assert kind.put.__code__.co_filename == multiprocessing.queues.__file__
