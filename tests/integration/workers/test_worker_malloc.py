"""Workers reuse what they get from plain malloc too, and give it back by the arena's rules."""

import ctypes
import ctypes.util
import io
import os
import resource
import statistics
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import shmpool
from support import MIB, call, items, wait_until

LIBC = ctypes.CDLL(None)
M_MMAP_THRESHOLD = -3
PIECE = 12 * MIB
PAGES = PIECE // resource.getpagesize()

pytestmark = pytest.mark.skipif(
    not hasattr(LIBC, "malloc_trim") or sysconfig.get_config_var("Py_GIL_DISABLED") == 1,
    reason="needs bytes that come from glibc's malloc, and a free-threaded Python uses mimalloc",
)


def private_memory(pid=None):
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def without_gaps(_=None):
    """What the test's own process had free must not pass for reused memory."""
    LIBC.malloc_trim(0)


def in_worker(function, length=1, **options):
    return list(items(lambda _: function(), length, **{"worker_init_fn": without_gaps} | options))


def pieces(count=8):
    """More than malloc, left to itself, ever keeps at the end of its heap."""
    return [bytes([number + 1]) * PIECE for number in range(count)]


def faults_of(action):
    """The fewest of a few tries, since a worker that is starved of CPU looks idle."""
    counts = []
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        action()
        counts.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
    return min(counts)


def leave_gaps():
    """Free 96 MiB in a way that only a trim gives back."""
    held = pieces(9)
    leave_gaps.last = max(held, key=id)


def busy_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline


def test_pillow_decodes_into_used_memory_and_gives_the_same_pixels(pool):
    file = io.BytesIO()
    Image.radial_gradient("L").resize((4000, 3000)).convert("RGB").save(file, "JPEG")

    def decode():
        return torch.from_numpy(np.array(Image.open(file).convert("RGB")))[::50, ::50].clone()

    ((faults, pixels),) = in_worker(lambda: (faults_of(decode), decode()))
    assert faults < PAGES and torch.equal(pixels, decode())


@pytest.mark.skipif(
    tuple(map(int, os.confstr("CS_GNU_LIBC_VERSION").split()[1].split(".")[:2])) < (2, 35),
    reason="this glibc always maps a block above 32 MiB",
)
@pytest.mark.parametrize("on_thread", [False, True])
def test_one_block_as_large_as_a_photo_is_reused(pool, on_thread):
    def count():
        with ThreadPoolExecutor(1) as thread:
            arguments = faults_of, lambda: b"x" * (3 * PIECE)
            return thread.submit(*arguments).result() if on_thread else faults_of(arguments[1])

    assert in_worker(count)[0] < PAGES


def test_huge_calloc_stays_out_of_memory(pool):
    def growth():
        before = private_memory()
        b"x" * (200 * MIB)
        zeros = bytes(200 * MIB)
        return private_memory() - before, zeros[-1]

    ((grown, last),) = in_worker(growth)
    assert grown < 4 * MIB and last == 0


def test_tensors_take_what_malloc_has_free_and_keep_their_values(pool):
    def growth():
        pieces()
        before = private_memory()
        tensors = [torch.full((PIECE,), number, dtype=torch.uint8) for number in range(3)]
        zeros = np.zeros(PIECE, np.uint8)
        grown = private_memory() - before
        return grown, [int(each.max()) for each in (*tensors, zeros)]

    ((grown, largest),) = in_worker(growth)
    assert grown < PIECE and largest == [0, 1, 2, 0]


def test_many_arrays_from_mallocs_free_memory_keep_their_values_also_when_resized(pool):
    def values():
        pieces()
        arrays = [np.full(2 * MIB + number, number, np.uint8) for number in range(24)]
        for array in arrays[::2]:
            array.resize(len(array) + MIB, refcheck=False)
        del arrays[1::4]
        arrays += [np.zeros(2 * MIB, np.uint8) for _ in range(6)]
        return [(int(each[0]), int(each.sum())) for each in arrays]

    kept = [(number, number * (2 * MIB + number)) for number in range(24) if number % 4 != 1]
    assert in_worker(values) == [kept + [(0, 0)] * 6]


def test_memory_of_an_unusual_sample_goes_back_before_the_next_one_ends(pool):
    def work(index):
        before = private_memory()
        if index % 5 == 0:
            leave_gaps()
        if index == 5:
            busy_until(lambda: private_memory() < before + 3 * PIECE)
        pieces(1)
        time.sleep(0.03)
        return before

    first, *later = items(work, 12, worker_init_fn=without_gaps)
    assert statistics.median_high(later) < first + 4 * PIECE and later[-1] < first + 4 * PIECE


def test_memory_that_only_the_first_few_batches_needed_goes_back(pool):
    def work(index):
        before = private_memory()
        if index < 5:
            leave_gaps()
        time.sleep(0.1)
        return before

    first, *later = items(work, 20, worker_init_fn=without_gaps)
    assert later[-1] < first + 4 * PIECE


def test_memory_that_every_batch_needs_is_kept_from_one_to_the_next(pool):
    def work(_):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        pieces()
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert statistics.median_low(list(items(work, 14, worker_init_fn=without_gaps))[4:]) < PAGES


def test_idle_worker_gives_it_back(pool):
    def work(_):
        before = private_memory()
        leave_gaps()
        return os.getpid(), before, private_memory()

    batches = items(work, persistent_workers=True, worker_init_fn=without_gaps)
    for _ in range(2):
        ((pid, before, busy),) = batches
        assert busy > before + 6 * PIECE
        wait_until(lambda: private_memory(pid) < busy - 7 * PIECE)  # noqa: B023


def test_worker_that_is_busy_with_one_long_sample_keeps_it(pool):
    def work():
        leave_gaps()
        before, end = private_memory(), time.monotonic() + 2
        busy_until(lambda: time.monotonic() > end)
        return before - private_memory()

    assert in_worker(work)[0] < PIECE


def test_cache_setting_covers_malloc_and_the_arena_together(no_pool_yet, monkeypatch):
    monkeypatch.setenv("SHMPOOL_WORKER_CACHE", " 120 mib ")
    shmpool.enable()

    def work(index):
        at_first = private_memory()
        if index == 5:
            torch.ones(15 * MIB)
        vars(leave_gaps).clear()
        leave_gaps()
        time.sleep(0.03)
        return at_first

    # Malloc's 96 MiB fit the setting alone, but not beside the arena's 60.
    start, *_, alone, together = items(work, 7)
    assert alone - start > 8 * PIECE
    assert together - start < 120 * MIB + 2 * PIECE


def test_cache_setting_holds_inside_a_long_sample(no_pool_yet, monkeypatch):
    monkeypatch.setenv("SHMPOOL_WORKER_CACHE", "64MiB")
    shmpool.enable()

    def work():
        before = private_memory()
        leave_gaps()
        busy_until(lambda: private_memory() < before + 64 * MIB + PIECE)

    in_worker(work)


def test_busy_worker_gives_it_back_while_memory_is_short_and_reuses_it_afterwards(pool, tmp_path):
    meminfo = tmp_path / "proc" / "meminfo"
    meminfo.parent.mkdir()

    def leave(mib):
        (draft := tmp_path / "draft").write_text(
            f"MemTotal: 67108864 kB\nMemAvailable: {1024 * mib} kB\n"
        )
        draft.replace(meminfo)

    def work():
        leave(60_000)
        shmpool._base._core.start_worker_memory(shmpool._base.cgroups.headroom(str(tmp_path)), None)
        before = private_memory()
        leave_gaps()
        assert private_memory() > before + 8 * PIECE
        leave(600)  # less than the margin and twice what is kept
        busy_until(lambda: private_memory() < before + 2 * PIECE)
        leave(60_000)
        busy_until(lambda: faults_of(lambda: pieces(18)) < PAGES)

    in_worker(work)


def reuses():
    """The pieces fit no gap of the test's own process."""
    return faults_of(lambda: [b"x" * (30 * MIB) for _ in range(8)]) < PAGES


def test_trainer_and_a_workers_own_child_are_left_as_they_are(pool):
    def work():
        if (pid := os.fork()) == 0:
            os._exit(reuses())
        return reuses(), os.waitpid(pid, 0)[1]

    assert in_worker(work) == [(True, 0)] and not reuses()


def test_cache_of_zero_leaves_malloc_alone(no_pool_yet, monkeypatch):
    monkeypatch.setenv("SHMPOOL_WORKER_CACHE", "0")
    shmpool.enable()
    assert in_worker(reuses) == [False]


def set_a_low_threshold(_=None):
    LIBC.mallopt(M_MMAP_THRESHOLD, MIB)


def test_mallopt_in_worker_init_fn_wins(pool):
    assert in_worker(reuses, worker_init_fn=set_a_low_threshold) == [False]


def start_here():
    return shmpool._base._core.start_worker_memory(shmpool._base.cgroups.headroom(), None)


def test_mallopt_in_the_trainer_wins_though_its_heap_has_a_large_gap(pool):
    # In a child, so that the test's own process keeps its settings.
    if (pid := os.fork()) == 0:
        try:
            gap = [bytes(MIB // 16) for _ in range(1000)]
            del gap[:-1]
            set_a_low_threshold()
            os._exit(0 if in_worker(reuses) == [False] else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize(
    ("name", "value", "wins"),
    [
        ("MALLOC_TRIM_THRESHOLD_", "0", True),
        ("MALLOC_MMAP_MAX_", "0", True),
        ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=7:glibc.malloc.top_pad=0", True),
        ("MALLOC_ARENA_MAX", "2", False),  # it says nothing about what is kept
    ],
)
def test_variables_for_mallocs_thresholds_win(pool, monkeypatch, name, value, wins):
    monkeypatch.setenv(name, value)
    ((reused, notes),) = in_worker(lambda: (reuses(), start_here()))
    assert reused != wins and ["malloc's memory" in note for note in notes] == [True] * wins


def run_under_another_allocator():
    shmpool.enable()
    ((total, notes),) = in_worker(lambda: (torch.ones(MIB).sum(), start_here()))
    print(int(total) == MIB, *notes, "malloc" in Path("/proc/self/maps").read_text())


@pytest.mark.parametrize(
    "library", ["jemalloc", pytest.param("tcmalloc_minimal", marks=pytest.mark.long)]
)
def test_preloaded_allocator_wins(library):
    if not (path := ctypes.util.find_library(library)):
        pytest.skip(f"{library} is not installed")
    out, _ = call(run_under_another_allocator, env={"LD_PRELOAD": path})
    assert out.startswith("True Workers do not reuse malloc's memory") and out.endswith("True\n")
