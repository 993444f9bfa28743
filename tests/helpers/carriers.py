"""The ways in which a tensor reaches another process, behind one interface, and what they cost."""

import contextlib
import gc
import multiprocessing.queues
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import pytest
import torch
import torch.multiprocessing as mp

import shmpool
from support import MIB, START_METHODS, items, pattern, wait_until

FORK = mp.get_context("fork")
CHANNELS = ["Queue", "SimpleQueue", "JoinableQueue", "Pipe", "one-way Pipe"]
PATIENCE = 30  # seconds to wait for what must come
# The most that a forked child can compute on safely: above it, torch's own OpenMP may hang there.
PIECE = 64 << 10

CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
moves_in_place = pytest.mark.skipif(
    not CAN_MOVE,
    reason="before torch 2.12, a private tensor cannot move into the pool",
)


def methods(*in_ci):
    """Every start method. A new interpreter is slow, so only fork and `in_ci` run by default."""
    return [
        pytest.param(method, marks=[] if method in ("fork", *in_ci) else pytest.mark.long)
        for method in START_METHODS
    ]


def channel(kind, context=FORK):
    """Return the end that receives and the end that sends."""
    if kind.endswith("Pipe"):
        return context.Pipe(duplex=kind == "Pipe")
    queue = getattr(context, kind)()
    return queue, queue


def send(end, item):
    (end.send if isinstance(end, Connection) else end.put)(item)


def receive(end):
    if isinstance(end, Connection):
        assert end.poll(PATIENCE)
        return end.recv()
    if isinstance(end, multiprocessing.queues.SimpleQueue):
        wait_until(lambda: not end.empty())
        return end.get()
    return end.get(timeout=PATIENCE)


def flush(end):
    """Wait until everything sent has left this process."""
    if isinstance(end, multiprocessing.queues.Queue):
        end.close()
        end.join_thread()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def running(target, *arguments, context=FORK, status=0):
    """Run `target` in a child during the block, and then require that it ends with `status`."""
    child = context.Process(target=target, args=arguments)
    child.start()
    try:
        yield child
        child.join(PATIENCE)
        assert child.exitcode == status
    finally:
        child.kill()
        child.join()


def finish(target, *arguments, **options):
    with running(target, *arguments, **options):
        pass


@contextlib.contextmanager
def task_pool(kind):
    """Yield a function that runs ``function(*arguments)`` in a Pool or executor of one process."""
    if kind == "Pool":
        with FORK.Pool(1) as pool:
            yield lambda function, *arguments: pool.apply_async(function, arguments).get(PATIENCE)
        return
    with ProcessPoolExecutor(1, FORK) as executor:
        process = psutil.Process(executor.submit(os.getpid).result(PATIENCE))
        try:
            yield lambda function, *rest: executor.submit(function, *rest).result(PATIENCE)
        except BaseException:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()  # or the executor would wait for a task that hangs
            raise


def batch(index, size=PIECE):
    """A loader's batch, which is in the batch pool."""
    [made] = items(lambda _: pattern(index, size))
    return made


def holds(tensor, index):
    return tensor.nbytes > 0 and torch.equal(tensor, pattern(index, tensor.nbytes))


def reuse_free_blocks():
    """Overwrite whatever the sharing pool has wrongly freed."""
    sizes = [size for size in (16, 1024, PIECE // 4) for _ in range(20)]
    return [torch.full((size,), -1, dtype=torch.int32).share_memory_() for size in sizes]


def open_files():
    """This process's descriptors and shared mappings. Stock takes one of each for a storage."""
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return len(os.listdir("/proc/self/fd")) + sum(line.split()[1][3] == "s" for line in mappings)


@contextlib.contextmanager
def no_file_for_each_tensor():
    gc.collect()
    before = open_files()
    yield
    assert open_files() - before < 50


class Usage:
    """The sharing pool's use from now on. That pool outlives each test, so it is never empty."""

    def __init__(self):
        gc.collect()
        self.start = shmpool.stats()

    def bytes(self):
        return shmpool.stats().shared_used_bytes - self.start.shared_used_bytes

    def blocks(self):
        return shmpool.stats().shared_live_blocks - self.start.shared_live_blocks

    def wait_for_return(self):
        """Wait until no PIECE is in use. Channels that are still open may use a little."""

        def returned():
            if self.bytes() >= PIECE:
                gc.collect()
            return self.bytes() < PIECE

        wait_until(returned)


def too_large():
    """A private tensor that can be shared only if the sharing pool grows."""
    return torch.empty(shmpool.stats().shared_reserved_bytes + 8 * MIB, dtype=torch.uint8)


@contextlib.contextmanager
def memory_short(machine):
    machine.host(64 << 30, MIB)
    try:
        yield
    finally:
        machine.host(64 << 30, 60 << 30)
