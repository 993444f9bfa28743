"""Arrays, frames and bytes on pipes and queues: copied once, and otherwise as on stock."""

import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import connection
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest

import shmpool
from carriers import (
    CHANNELS,
    FORK,
    PATIENCE,
    Usage,
    channel,
    die,
    finish,
    flush,
    memory_short,
    methods,
    no_file_for_each_tensor,
    receive,
    reuse_free_blocks,
    running,
    send,
    task_pool,
)
from sample_arrays import ARRAYS, IN_PLACE
from support import HELPERS, MIB, call, items, python, wait_until

pytestmark = [pytest.mark.usefixtures("pool"), pytest.mark.timeout(120)]
every_channel = pytest.mark.parametrize("kind", CHANNELS)


def numbers(start=0, size=MIB):
    return np.arange(start, start + size // 4, dtype=np.int32)


def is_in_a_pool(address):
    for mapping in psutil.Process().memory_maps(False):
        start, end = (int(edge, 16) for edge in mapping.addr.split("-"))
        if start <= address < end:
            return "memfd:shmpool" in mapping.path
    return False


def sent(item, kind="Pipe"):
    reader, writer = channel(kind)
    with running(lambda: (send(writer, item), flush(writer))):
        return receive(reader)


def in_a_batch(item):
    [received] = items(lambda _: item)
    return received


def echo(readers, writers):
    for reader, writer in zip(readers, writers, strict=True):
        array = receive(reader)
        send(writer, (array + 1, is_in_a_pool(array.ctypes.data)))
        flush(writer)


@pytest.mark.parametrize("method", methods("spawn"))
def test_array_is_used_in_place_on_every_channel_and_outlives_its_sender(method):
    context = multiprocessing.get_context(method)
    theirs, there = zip(*(channel(kind, context) for kind in CHANNELS), strict=True)
    mine, back = zip(*(channel(kind, context) for kind in CHANNELS), strict=True)
    for start, end in enumerate(there):
        send(end, numbers(start))
    finish(echo, theirs, back, context=context)
    reuse_free_blocks()
    for start, end in enumerate(mine, 1):
        array, was_in_place = receive(end)
        assert np.array_equal(array, numbers(start))
        assert was_in_place and is_in_a_pool(array.ctypes.data)


def add_one(array):
    array += 1
    return array, is_in_a_pool(array.ctypes.data)


@pytest.mark.parametrize("kind", ["Pool", "executor"])
def test_tasks_arguments_and_results_are_values_in_the_pool(kind):
    mine = numbers()
    with task_pool(kind) as run:
        result, was_in_place = run(add_one, mine)
    assert was_in_place and is_in_a_pool(result.ctypes.data)
    assert np.array_equal(mine, numbers()) and np.array_equal(result, numbers(1))


class Subclass(np.ndarray):
    pass


MORE_ARRAYS = {
    "read-only": lambda _: np.frombuffer(numbers().tobytes(), np.int32),
    "permuted": lambda _: numbers().reshape(4, 8, -1).transpose(1, 0, 2),
    "unaligned": lambda _: np.frombuffer(bytes(1) + numbers().tobytes(), np.int32, offset=1),
    "subclass": lambda _: numbers().view(Subclass),
    "small and read-only": lambda _: np.frombuffer(bytes(64), np.int32),
}


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("carry", [sent, in_a_batch])
@pytest.mark.parametrize("name", ARRAYS | MORE_ARRAYS)
def test_array_arrives_as_this_pythons_pickle_delivers_it(name, carry):
    def form(array):
        flags = array.flags.writeable, array.flags.aligned
        return type(array), array.dtype, array.shape, array.strides, flags

    before = (ARRAYS | MORE_ARRAYS)[name](IN_PLACE)
    after, expected = carry(before), pickle.loads(pickle.dumps(before))
    assert form(after) == form(expected) and np.array_equal(after, expected)
    assert np.array_equal(np.ma.getmaskarray(after), np.ma.getmaskarray(expected))


@pytest.mark.parametrize("carry", [sent, in_a_batch])
def test_frames_and_tables_are_used_in_place(carry):
    frame = pd.DataFrame({"number": numbers(), "real": numbers() / 2, "text": "word"})
    table = pa.table({"number": numbers(), "text": ["word"] * (MIB // 4)})
    new_frame, new_table = carry((frame, table))
    assert new_frame.equals(frame) and new_table.equals(table)
    assert is_in_a_pool(new_frame["real"].to_numpy().ctypes.data)
    assert is_in_a_pool(new_table["number"].chunk(0).buffers()[1].address)
    new_frame.loc[0, "number"] = -1
    assert frame.loc[0, "number"] == 0


@pytest.mark.parametrize("make", [bytes, bytearray, bytes.hex, list])
def test_large_pickle_skips_the_pipe(make):
    (reader, writer), item = FORK.Pipe(False), make(numbers().tobytes())
    writer.send(item)  # which would wait for good if it went through the pipe
    received = reader.recv()
    assert type(received) is type(item) and received == item


@every_channel
def test_no_write_crosses_between_sender_receivers_and_a_fork(kind):
    (reader, writer), mine = channel(kind), numbers()
    send(writer, mine)
    first = receive(reader)
    mine += 1
    send(writer, first)
    second = receive(reader)
    first += 2
    finish(lambda: (first.fill(-1), second.fill(-1)))
    assert [int(each[0]) for each in (mine, first, second)] == [1, 2, 0]
    assert np.array_equal(second, numbers())


@every_channel
def test_values_travel_in_the_pickle_when_memory_is_short(machine, kind):
    reader, writer = channel(kind)
    item = numbers(size=shmpool.stats().shared_reserved_bytes + 8 * MIB), bytes(8 * MIB)
    with memory_short(machine), running(lambda: (send(writer, item), flush(writer))):
        array, data = receive(reader)
    assert np.array_equal(array, item[0]) and data == item[1]
    assert not is_in_a_pool(array.ctypes.data)


def test_values_with_no_channel_stay_in_the_pickle():
    usage, data = Usage(), bytes(ForkingPickler.dumps(numbers()))
    assert b"shmpool" not in data and np.array_equal(pickle.loads(data), pickle.loads(data))
    with (
        connection.Listener() as listener,
        running(lambda: connection.Client(listener.address).send(numbers())),
    ):
        assert listener.accept().recv_bytes() == data
    assert usage.bytes() == 0


@pytest.mark.parametrize(
    "item", [numbers(), numbers().tobytes(), {"a": numbers(), "b": numbers(3)}], ids=type
)
def test_bytes_of_a_message_are_an_ordinary_pickle(item):
    usage, (reader, writer) = Usage(), FORK.Pipe()
    writer.send(item)
    data = reader.recv_bytes()
    writer.send(item)
    room = bytearray(3 * MIB)
    assert room[: reader.recv_bytes_into(room)] == data
    assert type(data) is bytes and b"shmpool" not in data and usage.bytes() == 0
    reuse_free_blocks()
    for _ in range(2):
        np.testing.assert_equal(pickle.loads(data), item)
    writer.send(item)
    with pytest.raises(OSError, match="bad message length"):
        reader.recv_bytes(MIB // 2)


def test_reading_bytes_calls_nothing_that_they_name(tmp_path):
    reader, writer = FORK.Pipe()
    writer.send(numbers())
    start = os.read(reader.fileno(), MIB)[4:64].partition(b"receive_values")[0]
    data = start + b"receive_values\x94\x93cos\nmkdir\nV%s\n\x85R." % bytes(tmp_path / "made")
    writer.send_bytes(data)
    assert reader.recv_bytes() == data and not (tmp_path / "made").exists()


@pytest.mark.parametrize("kind", ["Pipe", "one-way Pipe", "SimpleQueue"])
@pytest.mark.parametrize("size", [MIB, 20 * MIB])
def test_pipe_takes_two_large_messages_and_then_holds_the_sender_back(kind, size):
    (reader, writer), done, array = channel(kind), FORK.RawValue("i"), np.ones(size, np.uint8)

    def send_all():
        for done.value in range(8):
            send(writer, array)

    with running(send_all) as child:
        wait_until(lambda: done.value >= 2)
        wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
        time.sleep(0.2)
        assert done.value == 2
        assert [int(receive(reader)[-1]) for _ in range(8)] == [1] * 8


def test_imap_does_not_run_far_ahead_of_its_processes():
    usage, gate = Usage(), FORK.Event()
    with FORK.Pool(1, gate.wait) as pool:
        lengths = pool.imap(len, (np.ones(4 * MIB, np.uint8) for _ in range(12)))
        wait_until(lambda: usage.bytes() >= 8 * MIB)
        time.sleep(0.3)
        assert usage.bytes() <= 13 * MIB
        gate.set()
        assert list(lengths) == [4 * MIB] * 12


@pytest.mark.parametrize(("kind", "size"), [("Pipe", 150_000), ("one-way Pipe", 60_000)])
def test_what_fits_the_pipe_on_stock_is_sent_with_no_reader_waiting(kind, size):
    reader, writer = channel(kind)
    writer.send(numbers(size=size))
    assert np.array_equal(reader.recv(), numbers(size=size))


def test_put_never_waits_however_large_its_values():
    queue = FORK.Queue()
    for start in range(30):
        queue.put(numbers(start, 4 * MIB))
    assert [int(receive(queue)[0]) for _ in range(30)] == list(range(30))


@pytest.mark.long
@pytest.mark.parametrize("make", [np.asarray, np.ndarray.tobytes])
def test_value_of_several_gib_arrives(make):
    array = np.zeros(4200 * MIB, np.uint8)
    array[:: MIB - 1] = 7
    received = np.frombuffer(sent(make(array)), np.uint8)
    assert received.size == array.size and (received[:: MIB - 1] == 7).all()
    assert np.count_nonzero(received) == np.count_nonzero(array)


@pytest.mark.parametrize(
    ("count", "size"),
    [
        (300, 300_000),
        pytest.param(100_000, 99_000, marks=[pytest.mark.long, pytest.mark.timeout(600)]),
    ],
)
def test_kept_arrays_take_no_mapping_each_and_little_of_the_pool(count, size):
    usage, (reader, writer) = Usage(), FORK.Pipe()
    before = psutil.Process().memory_info().rss
    sending = running(lambda: [writer.send(numbers(n, size)) for n in range(count)])
    with sending, no_file_for_each_tensor():
        kept = [reader.recv() for _ in range(count)]
        finish(int)
    assert usage.blocks() <= 16
    assert all(np.array_equal(array, numbers(n, size)) for n, array in enumerate(kept))
    kept.clear()
    ctypes.CDLL(None).malloc_trim(0)  # or the heap keeps gigabytes, and every later fork is slow
    assert psutil.Process().memory_info().rss < before + 256 * MIB


@every_channel
def test_unread_values_survive_a_killed_sender_and_come_back_with_the_channel(kind):
    usage, ends = Usage(), list(channel(kind))
    send_two = lambda: [send(ends[1], numbers(n)) for n in range(2)]  # noqa: E731
    finish(lambda: (send_two(), flush(ends[1]), die()), status=-signal.SIGKILL)
    reuse_free_blocks()
    assert np.array_equal(receive(ends[0]), numbers()) and usage.bytes() >= MIB
    ends.clear()
    usage.wait_for_return()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_child_passes_arrays_through_the_pool_without_importing_torch(method):
    out, err = python(HELPERS / "programs/without_torch.py", method, env={"SHMPOOL": "1"})
    assert (out, err) == ("right True, in the pool True, torch False\n" * 2, "")


def use_queues_with_the_switch_off():
    import torch

    from carriers import batch, holds

    queue, changed = FORK.Queue(), []
    queue.put(changed)
    assert queue._thread is not None and not hasattr(type(queue).put, "__wrapped__")
    receive(queue)
    assert not is_in_a_pool(sent(numbers()).ctypes.data)
    kept = batch(1)
    with running(lambda: receive(queue).add_(1)):
        queue.put(kept)
    assert holds(kept, 2) and is_in_a_pool(kept.data_ptr())
    assert not is_in_a_pool(torch.ones(4).share_memory_().data_ptr())
    assert shmpool.stats().shared_used_bytes == 0


def test_switch_leaves_queues_as_on_stock_and_a_batch_can_still_be_sent_on():
    call(use_queues_with_the_switch_off, env={"SHMPOOL": "1", "SHMPOOL_QUEUES": " Off"})


def use_only_an_executor():
    with ProcessPoolExecutor(1, FORK) as executor:
        assert executor.submit(len, numbers()).result(PATIENCE) == MIB // 4


def test_log_of_a_program_with_only_queues_ends_with_their_figures():
    _, err = call(use_only_an_executor, env={"SHMPOOL": "1", "SHMPOOL_LOG": "1"})
    [line] = err.splitlines()
    assert line == "shmpool: queues and shared tensors took 1 block(s); peak 1 MiB"


def pass_values_until_killed(reader, writer, seed):
    gc.disable()
    kept = []
    while True:
        seed += 1
        writer.send(numbers(seed, 100_000 * (1 + seed % 9)))
        kept = [*kept[-3:], reader.recv()]
        if seed % 5 == 0 and os.fork() == 0:
            time.sleep(0.005)
            is_right = all(np.array_equal(each, numbers(each[0], each.nbytes)) for each in kept)
            kept[-1].fill(-1)
            if not is_right:
                print("a forked child saw wrong bytes", file=sys.stderr, flush=True)
            os._exit(0)
        assert all(np.array_equal(each, numbers(each[0], each.nbytes)) for each in kept)


@pytest.mark.parametrize(
    "kills", [20, pytest.param(1500, marks=[pytest.mark.long, pytest.mark.timeout(600)])]
)
def test_values_stay_right_and_come_back_under_kills_and_forks(kills, capfd):
    usage, kept = Usage(), []
    for number in range(kills):
        mine, theirs = FORK.Pipe()
        arguments = theirs, theirs, 1000 * number
        with running(pass_values_until_killed, *arguments, status=-signal.SIGKILL) as child:
            del arguments
            theirs.close()
            for _ in range(1 + number % 13):
                kept = [*kept[-20:], receive(mine)]
                mine.send(kept[-1])
            time.sleep(number % 7 * 0.0001)
            child.kill()
        mine.close()
        assert all(np.array_equal(each, numbers(each[0], each.nbytes)) for each in kept)
    kept.clear()
    usage.wait_for_return()
    assert capfd.readouterr().err == ""
