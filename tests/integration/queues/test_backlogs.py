"""What waits for a reader takes no more memory, and closing it no more work, than on stock."""

import ctypes
import os
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
import torch

import shmpool
from carriers import FORK, PATIENCE, Usage, finish, holds, receive, reuse_free_blocks, running
from support import MIB, pattern, wait_until

pytestmark = [pytest.mark.usefixtures("pool"), pytest.mark.timeout(120)]


@pytest.mark.parametrize("source", ["windows", "large windows", "memmap"])
def test_backlog_waits_by_reference(source, tmp_path):
    whole, size = np.arange(600_000, dtype=np.int32), 16_000 if source == "windows" else 250_000
    if source == "memmap":
        whole.tofile(tmp_path / "rows")
        whole = np.memmap(tmp_path / "rows", np.int32, "r")
    usage, queue = Usage(), FORK.Queue()
    tracemalloc.start()
    for start in range(300):
        queue.put(whole[start : start + size])
    time.sleep(0.3)
    private = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    pooled = usage.bytes()
    for start in range(300):
        assert np.array_equal(receive(queue), whole[start : start + size])
    assert private < 2 * MIB and pooled <= 66 * MIB
    usage.wait_for_return()


@pytest.mark.parametrize("count", [2, 64, 128])
def test_children_that_have_each_put_64_mib_are_joined_before_that_is_read(count):
    def produce():
        for number in range(count):
            queue.put(np.full(64 * MIB // count, number, np.uint8))

    queue, children = FORK.Queue(), 1 if count > 64 else 2
    for _ in range(children):
        finish(produce)
    assert [int(receive(queue)[-1]) for _ in range(children * count)] == [*range(count)] * children


def test_feeders_limit_holds_while_its_process_exits():
    usage, queue, chunk = Usage(), FORK.Queue(), np.arange(MIB, dtype=np.int32)
    with running(lambda: [queue.put(chunk[number:]) for number in range(60)]):
        wait_until(lambda: usage.bytes() >= 60 * MIB)
        time.sleep(0.5)
        assert usage.bytes() <= 73 * MIB
        assert all(np.array_equal(receive(queue), chunk[number:]) for number in range(60))


def test_backlog_of_tensors_on_one_array_waits_by_reference():
    """On stock the pipe takes under 200 such messages, and each has a descriptor and a copy."""
    whole, size = np.arange(100_000, dtype=np.int32), 16_000
    usage, queue, before = Usage(), FORK.Queue(), len(os.listdir("/proc/self/fd"))
    for start in range(1000):
        queue.put(torch.from_numpy(whole[start : start + size]))
    time.sleep(0.5)
    assert usage.bytes() < 200 * 4 * size and len(os.listdir("/proc/self/fd")) < before + 200
    for start in range(1000):
        assert np.array_equal(receive(queue), whole[start : start + size])


@pytest.mark.parametrize("together", [True, False])
def test_array_that_is_put_before_its_own_tensor_keeps_its_values(together):
    def produce():
        ctypes.CDLL(None).mallopt(-6, 0x55)  # M_PERTURB, which has glibc overwrite what is freed
        for number in range(300):
            tensor = pattern(number, 16_000)
            pair = tensor.numpy(), tensor
            for item in [pair] if together else pair:
                queue.put(item)
        has_put.set()
        has_read.wait(PATIENCE)

    queue, has_put, has_read = FORK.Queue(), FORK.Event(), FORK.Event()
    with running(produce):
        assert has_put.wait(PATIENCE)
        for number in range(300):
            array, tensor = receive(queue) if together else (receive(queue), receive(queue))
            assert holds(torch.from_numpy(array), number) and holds(tensor, number)
        has_read.set()


def test_large_value_gets_its_turn_beside_a_flood_of_small_items():
    queue, stop = FORK.Queue(), FORK.RawValue("b")

    def flood():
        queue.cancel_join_thread()
        while not stop.value:
            queue.put(bytes(200))
            time.sleep(0.01 * (queue.qsize() > 5000))

    with running(flood):
        wait_until(lambda: queue.qsize() > 2000)
        queue.put(np.ones(MIB))
        for _ in range(3000):
            time.sleep(0.0001)
            if isinstance(receive(queue), np.ndarray):
                break
        else:
            pytest.fail("the array never came")
        stop.value = True


def test_frames_that_are_read_as_bytes_and_dropped_come_back():
    usage, (reader, writer) = Usage(), FORK.Pipe(False)
    with running(lambda: [writer.send(np.full(MIB, number, np.uint8)) for number in range(40)]):
        assert all(len(reader.recv_bytes()) > MIB for _ in range(40))
    assert usage.bytes() == 0


@pytest.mark.parametrize("item", [1, np.ones(15_000)], ids=type)
def test_closing_a_pipe_takes_the_same_steps_however_many_are_open(item):
    def calls_for_each(count):
        calls, pipes = [], [FORK.Pipe() for _ in range(count)]
        for _, writer in pipes:
            writer.send(item)
        sys.setprofile(lambda *_: calls.append(None))
        for ends in pipes:
            for end in ends:
                end.close()
        sys.setprofile(None)
        return len(calls) / count

    usage = Usage()
    assert calls_for_each(300) < 2 * calls_for_each(10)
    usage.wait_for_return()


def test_another_program_reads_what_was_sent_before_both_ends_were_closed_here():
    usage, (reader, writer) = Usage(), FORK.Pipe(False)
    code = f"""if True:
        from multiprocessing.connection import Connection
        input()
        print(int(Connection({reader.fileno()}).recv().sum()))
    """
    options = {"pass_fds": [reader.fileno()], "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **options) as program:
        writer.send(np.ones(15_000))
        writer.send(np.ones(15_000))
        reader.close()
        writer.close()
        shmpool.stats()
        reuse_free_blocks()
        assert program.communicate(b"\n", PATIENCE)[0] == b"15000\n"
    usage.wait_for_return()
