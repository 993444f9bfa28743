"""Seeded programs that are right on stock torch. Each prints what its receiver sees.

usage: random_programs.py FIRST_SEED LAST_SEED [KIND_OF_PART ...]

The program's own hooks also write down each call, with its thread, and the receiver prints those.
Stock may pickle late. So the sender makes a message only once the receiver has the one before, or
else it makes them all while its feeder is held up.
"""

import collections
import concurrent.futures
import contextlib
import ctypes
import dataclasses
import functools
import gc
import io
import multiprocessing
import os
import pickle
import random
import sys
import tempfile
import threading
import time
import warnings
import weakref
import zlib

import numpy as np
import torch

FORK = multiprocessing.get_context("fork")
LIBC = ctypes.CDLL(None)
LIBC.malloc.restype = ctypes.c_void_p
# In int32s: the longest inline pickle, a batch's array, a loan, a pipe's value, an array that is
# used in place, and a copy that lets go of the GIL.
THRESHOLDS = [size // 4 for size in (1 << 10, 16 << 10, 64 << 10, 96 << 10, 256 << 10, 1 << 20)]
STEPS = 4
CALLS = os.open(tempfile.gettempdir(), os.O_TMPFILE | os.O_RDWR | os.O_APPEND)
DRAWS = random.Random(0)
SENDING = threading.Lock()

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    parts: list


def note(*words):
    """A loader's worker pickles on its own thread, where stock's uses a feeder."""
    thread = threading.current_thread().name.rpartition(" ")[2].rstrip("0123456789")
    if torch.utils.data.get_worker_info() is not None:
        thread = "worker"
    os.write(CALLS, f"{' '.join(map(str, words))} on {thread}\n".encode())


def calls():
    """Those since the last look. The sender's come before the receiver's."""
    text = os.pread(CALLS, 1 << 20, 0).decode()
    os.ftruncate(CALLS, 0)
    return text.splitlines()


class Counting:
    """Each pickle of it is another."""

    def __init__(self, part):
        self.parts, self.count = [part], 0

    def __getstate__(self):
        self.count += 1
        note("Counting.__getstate__", self.count)
        return {"parts": self.parts, "count": self.count, "drawn": DRAWS.random()}

    def __setstate__(self, state):
        note("Counting.__setstate__", state["count"])
        vars(self).update(state)


class Locking:
    """Its pickling takes the lock under which it is put."""

    def __init__(self, part):
        self.part = part

    def __reduce__(self):
        with SENDING:
            note("Locking.__reduce__")
            return list, ([self.part],)


class Delegating:
    def __init__(self, array):
        self.array = array

    def __reduce_ex__(self, protocol):
        note("Delegating.__reduce_ex__", protocol)
        return self.array.__reduce_ex__(protocol)


class Raising:
    def __reduce__(self):
        note("Raising.__reduce__")
        raise OSError("refused")


class Finalized:
    """Spoils its memory when it is dropped. Only the part arrives."""

    def __init__(self, part, spoil):
        self.part, self.spoil = part, spoil

    def __getstate__(self):
        return {"part": self.part, "spoil": None}

    def __del__(self):
        if self.spoil:
            self.spoil()


class Refilling:
    """Pickles as a scratch array, which it fills first."""

    def __init__(self, scratch, start, view):
        self.scratch, self.start, self.view = scratch, start, view

    def fill(self, start):
        self.scratch[:] = np.arange(start, start + len(self.scratch))
        return self.view(self.scratch)

    def __reduce__(self):
        return list, ([self.fill(self.start)],)


class Generating(Refilling):
    def __reduce__(self):
        return list, (), None, (self.fill(self.start + step) for step in range(4))


class Offering:
    """Offers its bytes to protocol 5, and spoils them once they are pickled."""

    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return bytes, (pickle.PickleBuffer(self.data) if protocol >= 5 else bytes(self.data),)

    def __del__(self):
        self.data[:] = bytes(len(self.data))


class Sender:
    def __init__(self, seed):
        self.seed, self.kept = seed, {}

    def __call__(self, step):
        self.chance = random.Random(f"{self.seed} {step}")
        return self.container(2)

    def count(self):
        chance = self.chance
        near = chance.choice(THRESHOLDS) * chance.choice([1, 1, 2]) + 8 * chance.randint(-2, 2)
        return chance.choice([near, near, near, 8 * chance.randint(1, 50)])

    def array(self):
        start = self.chance.randrange(1 << 20)
        return np.arange(start, start + self.count(), dtype=np.int32)

    def tensor(self):
        start = self.chance.randrange(1 << 20)
        return torch.arange(start, start + self.count(), dtype=torch.int32)

    def container(self, depth):
        chance = self.chance
        parts = [
            self.container(depth - 1) if depth and chance.random() < 0.25 else self.part()
            for _ in range(chance.randint(1, 3))
        ]
        kinds = [list, tuple, Record, lambda _: Pair(parts, 0), lambda _: dict(enumerate(parts))]
        return chance.choice(kinds)(parts)

    def part(self):
        kinds = sys.argv[3:] or [name for name in dir(self) if name.startswith("make_")]
        return getattr(self, self.chance.choice(kinds))()

    def views(self, whole):
        """Of an array or a tensor."""
        rows = whole.reshape(-1, 8)
        return self.chance.choice(
            [
                lambda: [whole],
                lambda: [whole, whole],
                lambda: [whole[:-1], whole[1:]],
                lambda: [whole[: len(whole) // 2], whole[len(whole) // 2 :]],
                lambda: [rows.T],
                lambda: [rows[:, 3]],
                lambda: [rows[:, 2:4]],
                lambda: [whole.reshape(-1, 2, 4)[..., -1]],
                lambda: [rows[::2, :3].T],
                lambda: [rows[:-1, 0], rows[1:, 0]],
                lambda: [whole[:-1], Refilling(self.array(), 0, np.asarray), whole[1:]],
            ]
        )()

    def either(self):
        return self.chance.choice([np.ndarray.view, torch.from_numpy])

    def make_tensors(self):
        return self.views(self.tensor())

    def make_arrays(self):
        return self.views(self.either()(self.array()))

    def make_array_beside_its_tensor(self):
        tensor = self.tensor()
        return [tensor.numpy(), *self.views(tensor)]

    def make_tensor_beside_its_array(self):
        array = self.array()
        return [torch.from_numpy(array), array, torch.from_numpy(array)]

    def make_array_and_later_its_tensor(self):
        if (tensor := self.kept.pop("under an array", None)) is not None:
            return tensor
        tensor = self.kept["under an array"] = self.tensor()
        return tensor.numpy()

    def make_collated(self):
        return self.views(torch.utils.data.default_collate([self.tensor()] * 2).view(-1))

    def make_unusual_array(self):
        array = self.array()
        return self.chance.choice(
            [
                lambda: array.astype(">i4"),
                lambda: array.astype("datetime64[s]"),
                lambda: array.view([("a", "i2"), ("b", "u2")]),
                lambda: array.reshape(2, 4, -1).transpose(1, 0, 2),
                lambda: array[::-1],
                lambda: np.broadcast_to(array, (2, len(array))),
                lambda: np.frombuffer(array.tobytes(), np.int32),
                lambda: np.ma.masked_less(array, array[3]),
                lambda: array.view(np.recarray),
                lambda: array[:500].astype(object),
            ]
        )()

    def make_hooked(self):
        return self.chance.choice([Counting, Locking])(self.either()(self.array()))

    def make_delegating(self):
        return Delegating(self.make_unusual_array())

    def make_bytes(self):
        kind = self.chance.choice([bytes, bytearray, lambda data: Offering(bytearray(data))])
        return kind(self.array().tobytes())

    def make_kept_and_refilled(self):
        fresh = self.array()
        kept = self.kept.setdefault(self.chance.randrange(2), fresh)
        kept += 1
        return self.either()(kept)

    def make_c_buffer(self):
        model = self.array()
        address = LIBC.malloc(model.nbytes)
        array = np.ctypeslib.as_array((ctypes.c_int32 * len(model)).from_address(address))
        array[:] = model

        def free():
            ctypes.memset(address, 255, model.nbytes)
            LIBC.free(ctypes.c_void_p(address))

        return Finalized(self.either()(array), free)

    def make_spoiled_when_dropped(self):
        array = self.array()
        part, spoil = self.either()(array[:]), functools.partial(array.fill, -1)
        if self.chance.random() < 0.6:
            finalized = Finalized(part, spoil)
            finalized.cycle = self.chance.choice([None, finalized])
            return finalized
        weakref.finalize(part, spoil)
        return part

    def make_refilling(self):
        scratch, view = self.array(), self.either()
        if self.chance.random() < 0.3:
            scratch = self.kept.setdefault("scratch", scratch)
        if self.chance.random() < 0.3:
            return Generating(scratch, 7, view)
        if self.chance.random() < 0.3:
            view = functools.partial(overlapping, view)
        return [Refilling(scratch, 1000 * number, view) for number in range(4)]


def overlapping(view, array):
    whole = view(array)
    return whole[:-1], whole[1:]


def leaves(item):
    if isinstance(item, Record | Finalized | Counting):
        item = vars(item)
    if isinstance(item, dict | list | tuple):
        parts = item.values() if isinstance(item, dict) else item
        return [leaf for part in parts for leaf in leaves(part)]
    return [item]


def aliasing(leaf):
    """Which operations return the leaf's own memory, which copy it, and which fail."""
    operations = [np.ascontiguousarray, lambda each: each.reshape(-1), lambda each: each.ravel()]
    if isinstance(leaf, torch.Tensor):
        operations += torch.Tensor.contiguous, lambda each: each.view(-1)
        operations += lambda each: each.t().contiguous(), lambda each: each.view(torch.int64)
    for operation in operations:
        try:
            yield np.may_share_memory(np.asarray(operation(leaf)), np.asarray(leaf))
        except RuntimeError:
            yield "fails"


def described(leaf):
    if isinstance(leaf, torch.Tensor):
        form = leaf.dtype, tuple(leaf.shape), *aliasing(leaf)
        return "tensor", *form, zlib.crc32(leaf.numpy().tobytes())
    if isinstance(leaf, np.ndarray):
        data = repr(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes()
        form = leaf.dtype, leaf.shape, leaf.strides, leaf.flags.writeable, leaf.flags.aligned
        return type(leaf).__name__, *form, *aliasing(leaf), zlib.crc32(data)
    return type(leaf).__name__, zlib.crc32(leaf) if isinstance(leaf, bytes | bytearray) else leaf


def add(number, leaf):
    is_numbers = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "i" and leaf.flags.writeable
    if is_numbers or isinstance(leaf, torch.Tensor):
        leaf += number


def serve(make, orders, send, has_feeder):
    sys.stderr = io.StringIO()  # where a feeder reports what it cannot pickle
    while (step := orders.recv()) is not None:
        item = make(step)
        with SENDING if has_feeder else contextlib.nullcontext():
            if make is not answer and step % 2:
                with contextlib.suppress(OSError):
                    send([np.ones(1 << 15), Raising()])
            send(item)
        del item


@contextlib.contextmanager
def from_a_process(kind, make):
    orders, theirs = FORK.Pipe()
    queue = None if kind == "Pipe" else getattr(FORK, kind)()
    send = queue.put if queue else theirs.send
    child = FORK.Process(target=serve, args=(make, theirs, send, kind == "Queue"))
    child.start()
    theirs.close()
    try:
        yield lambda step: (orders.send(step), (queue.get if queue else orders.recv)())[1]
    finally:
        orders.send(None)
        child.join()


@contextlib.contextmanager
def from_a_backlog(make):
    """The sender collects garbage at every allocation, and the reader starts late."""

    def put_all():
        gc.freeze()
        gc.set_threshold(1, 1, 1)
        with SENDING:
            queue.put(Locking(None))
            for step in range(STEPS):
                queue.put(make(step))
        has_put.release()
        has_read.acquire()

    queue, has_put, has_read = FORK.Queue(), FORK.Semaphore(0), FORK.Semaphore(0)
    child = FORK.Process(target=put_all)
    child.start()
    has_put.acquire()
    time.sleep(0.02)
    received = [queue.get() for _ in range(1 + STEPS)][1:]
    for line in sorted(calls(), key=lambda line: line.rpartition(" ")[2]):  # thread by thread
        os.write(CALLS, f"{line}\n".encode())
    try:
        yield lambda _: received.pop(0)
    finally:
        has_read.release()
        child.join()


@contextlib.contextmanager
def from_a_loader(in_collate, make):
    turn = FORK.Semaphore(0)

    def wait_and_make(step):
        turn.acquire()
        return make(step)

    class Steps:
        def __len__(self):
            return STEPS

        def __getitem__(self, step):
            return step if in_collate else wait_and_make(step)

    collate = wait_and_make if in_collate else lambda sample: sample
    options = {"num_workers": 1, "multiprocessing_context": FORK, "timeout": 60}
    batches = iter(torch.utils.data.DataLoader(Steps(), None, collate_fn=collate, **options))
    yield lambda _: (turn.release(), next(batches))[1]


@contextlib.contextmanager
def from_tasks(kind, make):
    global make_in_task
    make_in_task = make
    if kind == "Pool":
        with FORK.Pool(1) as pool:
            yield lambda step: pool.apply(task, (step,))
    else:
        with concurrent.futures.ProcessPoolExecutor(1, FORK) as executor:
            yield lambda step: executor.submit(task, step).result()


def task(step):
    return make_in_task(step)


def answer(parts):
    for leaf in parts:
        add(100, leaf)
    return parts


CARRIERS = [
    *[functools.partial(from_a_loader, in_collate) for in_collate in (True, True, True, False)],
    *[functools.partial(from_a_process, kind) for kind in ("Pipe", "Queue", "SimpleQueue")],
    *[functools.partial(from_tasks, kind) for kind in ("Pool", "executor")],
    *[from_a_backlog] * 2,
]


def run(seed):
    chance, kept = random.Random(seed), []

    def show(event, parts):
        for place, leaf in enumerate(parts):
            print(seed, event, place, *described(leaf))

    with chance.choice(CARRIERS)(Sender(seed)) as receive, from_a_process("Pipe", answer) as ask:
        for step in range(STEPS):
            parts = leaves(receive(step))
            show(f"received {step}", parts)
            print(seed, f"called {step}", *calls(), sep=" | ")
            add(1, chance.choice(parts))
            if chance.random() < 0.3:
                show(f"sent on {step}", ask(parts))
            if chance.random() < 0.3:
                sys.stdout.flush()
                if (pid := os.fork()) == 0:
                    answer(parts)
                    os._exit(0)
                assert os.waitpid(pid, 0)[1] == 0
            show(f"written {step}", parts)
            kept += [leaf for leaf in parts if chance.random() < 0.5]
            sys.stdout.flush()
    show("kept", kept)
    sys.stdout.flush()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".* is multi-threaded")  # it forks beside a Pool's threads
    torch.set_num_threads(1)
    gc.freeze()
    LIBC.mallopt(-6, 0x55)  # M_PERTURB, which has glibc overwrite what is freed
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        run(seed)
