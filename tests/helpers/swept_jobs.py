"""The jobs that test the sweep. Each runs in a new interpreter, and prints its workers' reports.

Memory is made to look short, so that a sweep follows every few batches whatever the time it takes.
"""

import contextlib
import ctypes
import dataclasses
import gc
import json
import mmap
import os
import random
import signal
import sys
import threading
import time
import zlib
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import shmpool
from forked import fork, has_ended, succeeded
from machines import GIB, Machine
from shmpool._base.runtime import runtime
from shmpool._diagnostics.memory import usage
from shmpool._loader.sweeping import Sweeps
from support import MIB, unchanged, wait_until

COUNT, WORKERS, BATCHES = 64_000, 3, 60
SIZE = COUNT * 512  # with each record's header
AMBUSHES = ["", "signal", "signal_on_thread", "pipe", "timed_wait", "shared_wait", "spin", "death"]
LIBC = ctypes.CDLL(None)


def given_back():
    """On stock, no process has sweeps."""
    return getattr(Sweeps.latest and Sweeps.latest.sweeper, "given_back", 0)


def content(index):
    return index.to_bytes(4, "little") * 108


def probed(name):
    return ctypes.c_long.in_dll(LIBC, name).value


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def sweep_files():
    """This process's descriptors of a shared copy."""
    found = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            found += [path] if "shmpool-sweep" in os.readlink(path) else []
    return found


def private_dirty():
    return int(Path("/proc/self/smaps_rollup").read_text().split("Private_Dirty:")[1].split()[0])


class Reads(IterableDataset):
    """Each worker reads records at random, then checks all of them, and then sends a report."""

    checks_heap = True

    def __init__(self, machine):
        self.machine, self.records, self.buffers = machine, [], []
        for index in range(COUNT):
            self.records.append(content(index))
            if index % 50 == 0:  # Its bytes lie in a page of records.
                self.buffers.append(bytearray(len(content(0)) + sys.getsizeof(b"") - 1))
        self.changes = {}  # what the buffers should begin with

    def __iter__(self):
        self.id = get_worker_info().id
        self.chance = random.Random(self.id)
        self.begin()
        if self.checks_heap:
            LIBC.check_sweeps()
        before = private_dirty()
        for batch in self.batches():
            indices = self.chance.sample(range(len(self.records)), 400)
            self.step(batch)
            time.sleep(0.001)
            yield zlib.crc32(b"".join([self.records[index] for index in indices]))
        shared = sum(path.stat().st_blocks * 512 for path in sweep_files())
        grown = ((private_dirty() - before) << 10) - shared // WORKERS
        self.check()
        yield {
            "grown": grown,
            "shared": shared,
            "given_back": given_back(),
            "obstacle": Sweeps.latest and Sweeps.latest.obstacle,
            **{
                name: probed(name)
                for name in ("sweeps", "changed_by_sweeps", "checked_bytes", "writes")
            },
        }

    def begin(self):
        pass

    def batches(self):
        return range(BATCHES)

    def step(self, batch):
        pass

    def check(self):
        assert all(record == content(index) for index, record in enumerate(self.records))
        firsts = {place: each[0] for place, each in enumerate(self.buffers) if each[0]}
        assert firsts == self.changes


class Changes(Reads):
    def step(self, batch):
        for place in self.chance.sample(range(len(self.buffers)), 5):
            self.buffers[place][0] = self.changes[place] = 1 + self.id + 3 * batch
        index = self.chance.randrange(len(self.records))
        self.records[index] = content(index)


class ChangesAll(Reads):
    """No page that one worker has copied is of use to another."""

    def step(self, batch):
        self.kept = [*getattr(self, "kept", []), self.chance.sample(self.records, 2000)]


class Forks(Changes):
    """Children live through several sweeps, and must still see what was there at their fork."""

    def begin(self):
        self.children, (self.wait_end, self.wake_end) = [], os.pipe()

    def step(self, batch):
        def child():
            os.read(self.wait_end, 1)
            assert not sweep_files()
            Reads.check(self)

        super().step(batch)
        if batch % 20 == 10:
            self.children.append(fork(child))

    def check(self):
        os.write(self.wake_end, bytes(len(self.children)))
        assert all(map(succeeded, self.children))
        super().check()


class AtRandom(Forks):
    """A seeded program of the things that a dataset does to its objects. It sends what it sees."""

    def begin(self):
        super().begin()
        self.chance = random.Random(f"{os.environ['SEED']} {self.id}")
        self.kept, self.seen = {}, 0

    def batches(self):
        return range(BATCHES // 2)

    def step(self, batch):
        chance, records = self.chance, self.records
        some = chance.sample(range(len(records)), chance.choice([1, 30, 1000]))
        start = chance.randrange(len(records) - 4000)

        def renew():
            del records[start : start + 4000]
            records[start:start] = map(content, range(start, start + 4000))

        actions = [
            lambda: Changes.step(self, batch),
            lambda: Forks.step(self, 10 * (batch > 20)),  # A living child hides what is copied.
            lambda: self.kept.update((index, [records[index], batch]) for index in some),
            lambda: [self.kept.pop(index, None) for index in some],
            lambda: {records[index] for index in some},  # A hash is stored in its object.
            lambda: gc.collect(0),
            self.kept.clear,
            renew,
        ]
        for action in chance.sample(actions, 2):
            action()
        counts = [sys.getrefcount(records[index]) for index in some]
        self.seen = zlib.crc32(repr((counts, [*self.kept])).encode() + b"".join(self.buffers))

    def __iter__(self):
        for each in super().__iter__():
            yield each ^ self.seen if isinstance(each, int) else each


class HasRoom(Changes):
    """It goes on until its budget has paid for giving back every page."""

    checks_heap = False

    def __init__(self, machine):
        super().__init__(machine)
        machine.host(64 * GIB, 60 * GIB)

    def batches(self):
        deadline = time.monotonic() + 60
        while given_back() <= SIZE and time.monotonic() < deadline:
            time.sleep(0.03)
            yield 0


class RunsShortLate(HasRoom):
    """It copies more than its budget pays for, and then nothing, so no page fault prompts it."""

    def batches(self):
        assert all(self.records)
        self.chance.sample = lambda _, count: range(count)
        deadline = time.monotonic() + 20
        while given_back() < 0.8 * SIZE and time.monotonic() < deadline:
            if given_back():
                (self.machine.root / f"began {self.id}").touch()
            if self.id == 0 and len(list(self.machine.root.glob("began *"))) == WORKERS:
                self.machine.host(64 * GIB, 400 * MIB)
            time.sleep(0.01)
            yield 0


class Frees(Reads):
    """Swept memory is freed, and new memory with the same bytes takes its addresses."""

    def __init__(self, machine):
        super().__init__(machine)
        ctypes.pythonapi.PyObject_GetArenaAllocator(allocator := (ctypes.c_void_p * 3)())
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        self.allocate = ctypes.PYFUNCTYPE(pointer, pointer, size)(allocator[1])
        self.free = ctypes.PYFUNCTYPE(None, pointer, pointer, size)(allocator[2])
        self.region = ctypes.memset(self.allocate(None, MIB), 7, MIB)

    def step(self, batch):
        assert ctypes.string_at(self.region, MIB) == b"\7" * MIB
        if batch == 30:
            self.free(None, self.region, MIB)
            self.region = self.allocate(None, MIB)
        ctypes.memset(self.region, 7, MIB)
        if batch == 45:
            del self.buffers[:], self.records[:]
            self.records += map(content, range(COUNT))


class Nests(Changes):
    checks_heap = False

    def step(self, batch):
        super().step(batch)
        if batch == 30:
            torch.multiprocessing.current_process().daemon = False
            inner = DataLoader(self.records, 4000, num_workers=2, collate_fn=b"".join, timeout=60)
            assert b"".join(inner) == b"".join(self.records)


class Ambushed(Reads):
    """Native code writes to a buffer between a sweep's comparison and its system call."""

    checks_heap = False

    def begin(self):
        self.targets = (ctypes.c_void_p * len(self.buffers))(*map(address_of, self.buffers))
        LIBC.lay_ambush(AMBUSHES.index(self.ambush), self.targets, ctypes.c_long(len(self.targets)))

    def check(self):
        assert sum(each[0] for each in self.buffers) == probed("writes"), "A write was lost."


class ReadsOnAThread(Reads):
    checks_heap = False

    def begin(self):
        def read_all():
            for place, buffer in enumerate(self.buffers):
                self.changes[place] = os.readv(reader, [memoryview(buffer)[:1]])

        reader, self.writer = os.pipe()
        self.thread = threading.Thread(target=read_all)
        self.thread.start()

    def step(self, batch):
        os.write(self.writer, b"\1" * 10)

    def check(self):
        os.write(self.writer, b"\1" * len(self.buffers))
        self.thread.join()
        super().check()


class HasIdleThreads(Changes):
    checks_heap = False

    def begin(self):
        torch.set_num_threads(2)
        assert torch.ones(1 << 20).sum() == 1 << 20
        assert (np.ones((300, 300)) @ np.ones((300, 300))).all()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        assert len(os.listdir("/proc/self/task")) >= 4


class TakesSignals(Changes):
    checks_heap = False

    def begin(self):
        signal.signal(signal.SIGALRM, lambda *_: self.buffers[0].__setitem__(1, 7))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)

    def check(self):
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert self.buffers[0][1] == 7
        super().check()


class Locks(Reads):
    def begin(self):
        assert LIBC.mlock(ctypes.c_void_p(address_of(self.buffers[0])), 1) == 0


class Protects(Reads):
    """A program may run code from a small buffer, whose page must stay executable."""

    def begin(self):
        self.page = address_of(self.buffers[len(self.buffers) // 2]) & -mmap.PAGESIZE
        assert LIBC.mprotect(ctypes.c_void_p(self.page), mmap.PAGESIZE, 7) == 0

    def check(self):
        assert f"-{self.page + mmap.PAGESIZE:x} rwxp" in Path("/proc/self/maps").read_text()


class HasARing(Reads):
    def begin(self):
        io_setup = {"x86_64": 206, "aarch64": 0}[os.uname().machine]
        assert LIBC.syscall(io_setup, 1, ctypes.byref(ctypes.c_ulong())) == 0


class ReusesTheDescriptor(Changes):
    def step(self, batch):
        super().step(batch)
        if batch == 30:
            [path] = sweep_files()
            self.other = os.memfd_create("other")
            os.dup2(self.other, int(path.name))

    def check(self):
        assert os.fstat(self.other).st_size == 0
        super().check()


class HasNoRoom(Changes):
    def begin(self):
        if self.id == 0:
            self.machine.host(64 * GIB, MIB)
        wait_until(lambda: self.machine.memory().host().available == MIB)


class Dies(Changes):
    """The first worker to write a region is killed half way through. The others go on."""

    def begin(self):
        LIBC.lay_ambush(AMBUSHES.index("death"), None, ctypes.c_long(0))

    def check(self):
        super().check()
        (self.machine.root / f"given back {self.id}").write_text(str(given_back()))


def dataset_of(name, directory):
    machine = Machine(Path(directory))
    machine.host(64 * GIB, 400 * MIB)
    runtime.headroom = machine.memory
    if name in AMBUSHES:
        Ambushed.ambush, name = name, "Ambushed"
    return globals()[name](machine)


def batches_of(dataset, **options):
    options = {"num_workers": WORKERS, "multiprocessing_context": "fork", "timeout": 100} | options
    return DataLoader(dataset, None, collate_fn=unchanged, **options)


def run(name, directory, epochs=1, **options):
    dataset = dataset_of(name, directory)
    loader, results = batches_of(dataset, **options), []
    for _ in range(epochs):
        results += loader
        assert not sweep_files()
    Reads.check(dataset)
    print(json.dumps(results))


def run_with_a_report(name, directory):
    loader = batches_of(dataset_of(name, directory), persistent_workers=True)
    results = list(loader)
    pids = [each.pid for each in loader._iterator._workers]
    words = usage.describe(runtime.headroom().host(), pids, False, loader.dataset)
    epoch = dataclasses.asdict(shmpool.epoch_report(loader))
    print(json.dumps([*results, epoch | {"usage": words}]))


def run_persistent(name, directory):
    run(name, directory, 2, persistent_workers=True)


def run_alone(name, directory):
    run(name, directory, num_workers=1)


def run_with_a_death(name, directory):
    batches = iter(batches_of(dataset_of(name, directory), prefetch_factor=BATCHES + 1))
    wait_until(lambda: any(has_ended(each.pid) for each in batches._workers))
    survivors = [place for place, each in enumerate(batches._workers) if not has_ended(each.pid)]
    assert len(survivors) == WORKERS - 1
    reports = [Path(directory, f"given back {worker}") for worker in survivors]
    wait_until(lambda: all(each.exists() and each.read_text() for each in reports))
    try:
        list(batches)
    except RuntimeError as error:
        assert "Killed" in str(error) or "SIGKILL" in str(error), error
    else:
        raise AssertionError("The death went unnoticed.")
    # Nothing but the workers has the shared copy, so it goes with them however they end.
    assert not sweep_files() and "shmpool-sweep" not in Path("/proc/self/maps").read_text()
    print(json.dumps([{"given_back": int(each.read_text())} for each in reports]))
