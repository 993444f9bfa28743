"""Workers reuse the memory of their large temporaries, and nothing else about them changes."""

import ctypes
import multiprocessing
import os
import re
import resource
import shlex
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import shmpool
from support import MIB, Made, after, call, items, loader, pattern, small_shm, wait_until

LIMITER = shlex.split(os.environ.get("SHMPOOL_TEST_LIMITER", ""))
LARGE = 40 * MIB  # malloc maps anything of this size afresh
FILLED = {
    "torch": lambda size: torch.full((size,), 1, dtype=torch.uint8),
    "numpy": lambda size: np.full(size, 1, np.uint8),
}
each_library = pytest.mark.parametrize("filled", FILLED.values(), ids=FILLED)


def private_memory(pid=None):
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_worker(function):
    """An assertion that fails in the worker is raised here."""
    (result,) = items(lambda _: function())
    return result


def kept_of(filled, size=LARGE):
    """How much of a temporary this process still holds once it is freed."""
    temporary = filled(size)
    trim = ctypes.CDLL(None).malloc_trim  # what malloc keeps in its own heap does not count
    trim(0)
    held = private_memory()
    del temporary
    trim(0)
    return size - (held - private_memory())


def leave_used_memory():
    FILLED["torch"](LARGE)


@each_library
def test_repeated_temporary_takes_no_page_faults(pool, filled):
    def count(_):
        before = faults()
        filled(LARGE)
        return faults() - before

    # Even on huge pages, a fresh mapping takes 20.
    assert min(items(count, 6)) < 10


@each_library
def test_trainer_keeps_nothing(pool, filled):
    assert in_worker(lambda: kept_of(filled)) > LARGE - 4 * MIB
    assert kept_of(filled) < 4 * MIB


@pytest.mark.parametrize(("setting", "most"), [("0", 0), ("16 MiB", 16 * MIB)])
def test_cache_setting_bounds_what_a_worker_keeps(no_pool_yet, monkeypatch, setting, most):
    monkeypatch.setenv("SHMPOOL_WORKER_CACHE", setting)
    shmpool.enable()
    for kept in in_worker(lambda: [kept_of(filled) for filled in FILLED.values()]):
        assert abs(kept - most) < 3 * MIB


def test_idle_worker_gives_its_memory_back(pool):
    def work(_):
        leave_used_memory()
        return os.getpid(), private_memory()

    batches = items(work, persistent_workers=True)
    ((pid, busy),) = batches
    wait_until(lambda: private_memory(pid) < busy - LARGE + 4 * MIB)


def transform(index):
    """Operations whose libraries allocate in their own ways, or choose kernels by alignment."""
    random = torch.Generator().manual_seed(index)
    image = torch.rand(1, 3, 200 + index, 301, generator=random)
    blurred = torch.nn.functional.conv2d(image, torch.rand(8, 3, 5, 5, generator=random))
    window = torch.hann_window(512)
    spectrum = torch.stft(image.flatten(), 512, window=window, return_complex=True).abs().log()
    array = np.clip(blurred.numpy().astype(np.float64), 10, 20)
    padded = np.pad(array[0, 0], 30)
    results = blurred, spectrum, image[0, 0] @ image[0, 1].T
    assert all(result.data_ptr() % 64 == 0 for result in results)
    arrays = np.exp(array).sum(axis=1), np.fft.rfft(padded), np.sort(padded, axis=None)
    return [*(result.numpy().tobytes() for result in results), *(a.tobytes() for a in arrays)]


def test_values_are_the_same_to_the_bit_as_on_stock(no_pool_yet):
    stock = list(items(transform, 4))
    shmpool.enable()
    assert list(items(transform, 4)) == stock


def test_zeros_are_zero_in_used_memory(pool):
    def check():
        for size in [70_000, MIB + 1, 5 * MIB + 3, LARGE - 1, LARGE + 5 * MIB]:
            leave_used_memory()
            assert not np.zeros(size, np.uint8).any()

    in_worker(check)


def test_sparse_allocations_do_not_become_resident(pool):
    def growth():
        before, held = private_memory(), []
        for _ in range(3):
            held = [np.zeros(512 * MIB, np.uint8), torch.empty(512 * MIB, dtype=torch.uint8)]
            held += [torch.empty(16 * MIB, dtype=torch.uint8) for _ in range(20)]
            for sparse in held:
                sparse[:: 2 * MIB] = 1
        return private_memory() - before

    assert in_worker(growth) < 200 * MIB


def test_huge_sparse_zeros_in_a_collate_take_no_memory_of_any_kind(pool):
    def collate(index):
        before = status("VmRSS")
        zeros = np.zeros(1024 * MIB, np.uint8)
        zeros[index] = 1
        return status("VmRSS") - before, zeros[:3].tolist()

    for index, (growth, head) in enumerate(items(int, 3, collate_fn=collate)):
        assert growth < 8 * MIB and head == [at == index for at in range(3)]
    assert shmpool.stats().reserved_bytes <= 64 * MIB


def test_memory_that_was_given_back_no_longer_counts_against_ulimit_d(pool):
    def check():
        resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + 300 * MIB, -1))
        below = [FILLED["torch"](20 * MIB) for _ in range(10)]
        above = pattern(1, 30 * MIB)
        del below
        shmpool._base._core.give_back_arena()
        assert len(bytes(200 * MIB)) == 200 * MIB
        assert FILLED["torch"](100 * MIB).min() == 1 and above[-1] == 1 + 7 * (len(above) - 1)

    in_worker(check)


def test_worker_that_limits_its_addresses_can_allocate_as_on_stock(no_pool_yet):
    def beside_the_pools():
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        edges = [line[0].split("-") for line in lines if "shmpool" not in line[-1]]
        return sum(int(end, 16) - int(start, 16) for start, end in edges)

    def work():
        leave_used_memory()
        added = beside_the_pools() - before
        resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + 2048 * MIB, -1))
        held = []
        for make in (np.empty, lambda size, _: torch.empty(size, dtype=torch.uint8)):
            large = make(1900 * MIB, np.uint8)
            held.append(pattern(len(held), MIB))
            del large
            assert len(bytes(1900 * MIB)) == 1900 * MIB
        assert all(torch.equal(tensor, pattern(at, MIB)) for at, tensor in enumerate(held))
        return added, kept_of(FILLED["torch"])

    shmpool.enable()
    before = beside_the_pools()
    added, kept = in_worker(work)
    # Each new thread has a stack, and malloc reserves up to 128 MiB for it.
    assert added < 512 * MIB and kept > LARGE - 4 * MIB


def mapping_of(tensor):
    """What the kernel says of the mapping that has the tensor."""
    for mapping in re.split(r"\n(?=\w+-\w+ )", Path("/proc/self/smaps").read_text()):
        start, end = (int(edge, 16) for edge in mapping.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return mapping
    raise LookupError


def ask_for_huge_pages():
    def twice():
        FILLED["torch"](8 * MIB)
        shmpool._base._core.give_back_arena()
        return [" hg" in mapping_of(each) for each in [FILLED["torch"](8 * MIB) for _ in range(2)]]

    shmpool.enable()
    advice, batch = in_worker(lambda: (twice(), pattern(1, 8 * MIB)))
    assert torch.equal(batch, pattern(1, 8 * MIB))
    # The pool takes its huge pages without advice, and a kernel may have none to give.
    in_pool = re.search(r"ShmemPmdMapped:\s*[1-9]", mapping_of(batch))
    print(*advice, *(["and in the pool"] if in_pool and not any(advice) else []))


HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@pytest.mark.skipif(not HUGE_PAGES.exists(), reason="this kernel has no huge pages")
@pytest.mark.parametrize(("setting", "wanted"), [("1", True), ("0", False), (" 0 ", False)])
def test_numpys_switch_for_huge_pages_is_obeyed(no_pool_yet, monkeypatch, capsys, setting, wanted):
    monkeypatch.setenv("NUMPY_MADVISE_HUGEPAGE", setting)
    ask_for_huge_pages()
    wanted = wanted and "[never]" not in HUGE_PAGES.read_text()
    assert capsys.readouterr().out == f"{wanted} {wanted}\n"


@pytest.mark.skipif(not HUGE_PAGES.exists(), reason="this kernel has no huge pages")
def test_host_that_says_never_is_not_asked_for_huge_pages(tmp_path):
    (never := tmp_path / "enabled").write_text("always madvise [never]\n")
    within = [*small_shm(), *after(f"mount --bind {never} {HUGE_PAGES}")]
    assert call(ask_for_huge_pages, within=within)[0] == "False False\n"


def test_resizing_keeps_the_contents_also_of_memory_from_before_the_worker(pool):
    inherited = pattern(1, MIB), pattern(1, MIB).numpy().copy()

    def check():
        for tensor, array in [inherited, (pattern(1, MIB), pattern(1, MIB).numpy().copy())]:
            for size in [3 * MIB, LARGE, 2 * MIB, 4000]:
                tensor.untyped_storage().resize_(size)
                tensor.resize_(size // 4)
                array.resize(size // 4, refcheck=False)
                leave_used_memory()
                expected = pattern(1, min(size, MIB))
                assert torch.equal(tensor[: MIB // 4], expected)
                assert np.array_equal(array[: MIB // 4], expected) and not array[MIB // 4 :].any()
        grown = np.fromiter(range(100_000), np.int64)
        assert np.array_equal(grown, np.arange(100_000))

    in_worker(check)


def test_threads_free_and_resize_each_others_memory(pool):
    def make(index):
        return [pattern(index, MIB + index * 4096), pattern(index, MIB).numpy().copy()]

    def consume(index, made):
        tensor, array = made.pop(0), made.pop()
        array.resize(MIB, refcheck=False)
        assert torch.equal(tensor, pattern(index, tensor.nbytes))
        assert np.array_equal(array[: MIB // 4], tensor[: MIB // 4])
        return make(index)

    def check():
        with ThreadPoolExecutor(3) as threads:
            futures = [threads.submit(consume, index, make(index)) for index in range(30)]
            for index, future in enumerate(futures):
                consume(index, future.result())

    in_worker(check)


def test_fork_inside_a_busy_worker_shares_nothing_and_does_not_hang(pool):
    def check():
        held, done = [pattern(1, MIB), pattern(2, MIB)], threading.Event()

        def allocate():
            while not done.is_set():
                np.add(torch.empty(LARGE, dtype=torch.uint8)[:8].numpy(), 1)

        thread = threading.Thread(target=allocate)
        thread.start()
        for _ in range(5):
            if (pid := os.fork()) == 0:
                intact = torch.equal(held.pop(), pattern(2, MIB))
                held[0].zero_()
                os._exit(0 if intact and kept_of(FILLED["torch"]) < 4 * MIB else 1)
            assert os.waitpid(pid, 0)[1] == 0
        done.set()
        thread.join()
        assert all(torch.equal(tensor, pattern(1 + at, MIB)) for at, tensor in enumerate(held))

    in_worker(check)


def test_worker_of_a_worker_reuses_memory_too(pool):
    def nested():
        multiprocessing.current_process().daemon = False
        outer = pattern(3, MIB)
        return in_worker(lambda: (outer + 1, [kept_of(filled) for filled in FILLED.values()]))

    tensor, kept = in_worker(nested)
    assert torch.equal(tensor, pattern(4, MIB)) and min(kept) > LARGE - 4 * MIB


def test_lazy_clones_stay_apart(pool):
    def check():
        original = pattern(1, MIB)
        clone = torch._lazy_clone(original)
        assert torch._C._is_cow_tensor(clone)
        clone.add_(1)
        last = torch._lazy_clone(original)
        del original
        leave_used_memory()
        assert torch.equal(clone, pattern(2, MIB)) and torch.equal(last.add_(2), pattern(3, MIB))

    in_worker(check)


def test_memory_profilers_see_each_allocation_and_free(pool):
    def profile():
        with torch.autograd.profiler.profile(profile_memory=True) as profiler:
            for size in [MIB, 100]:
                torch.empty(size, dtype=torch.uint8)
        events = profiler.kineto_results.events()
        tracemalloc.start()
        np.empty(LARGE, np.uint8)
        sizes = [event.nbytes() for event in events if event.name() == "[memory]"]
        return sizes, tracemalloc.get_traced_memory()

    sizes, (traced_now, traced_peak) = in_worker(profile)
    assert sizes == [MIB, -MIB, 100, -100]
    assert traced_now < MIB and traced_peak >= LARGE


def keep_until_exit(index):
    keep_until_exit.held = pattern(index, MIB), np.ones(MIB)
    return pattern(index, MIB), [kept_of(filled) for filled in FILLED.values()]


def load_in_a_spawned_worker():
    shmpool.enable()
    batches = iter(
        loader(Made(keep_until_exit, 2), None, num_workers=1, multiprocessing_context="spawn")
    )
    (worker,) = batches._workers
    for index, (tensor, kept) in enumerate(batches):
        assert torch.equal(tensor, pattern(index, MIB)) and min(kept) > LARGE - 4 * MIB
    print(worker.exitcode)


def test_spawned_worker_under_ulimit_v_reuses_memory_and_exits_cleanly():
    assert call(load_in_a_spawned_worker, within=after("ulimit -v 12000000")) == ("0\n", "")


def start_with_another_allocator():
    c10 = ctypes.CDLL("libc10.so")
    mobile = c10._ZN3c1028GetDefaultMobileCPUAllocatorEv
    mobile.restype = ctypes.c_void_p
    c10._ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh(ctypes.c_void_p(mobile()), 0)
    notes = shmpool._base._core.start_worker_memory(shmpool._base.cgroups.headroom(), None)
    return notes, [kept_of(filled) for filled in FILLED.values()]


def test_allocator_that_another_library_has_set_stays_in_place(pool):
    # In a worker, so that the test's own process keeps torch's allocator.
    notes, (by_torch, by_numpy) = in_worker(start_with_another_allocator)
    assert len(notes) == 1 and "torch's memory: another library has replaced" in notes[0]
    assert by_torch < 4 * MIB and by_numpy > LARGE - 4 * MIB


def take_turns_with_all_of_the_memory():
    """Each large step fits the limit only if the worker has given back what it kept."""
    shmpool.enable(size="4MiB")
    headroom, ballast = shmpool._base.cgroups.headroom(), os.memfd_create("ballast")
    os.posix_fallocate(ballast, 0, headroom.cgroup().available - 400 * MIB)

    def keep():
        wait_until(lambda: kept_of(FILLED["torch"], 60 * MIB) > 50 * MIB)

    def work(_):
        room, at_first = headroom.cgroup().available - 30 * MIB, private_memory()
        keep()
        FILLED["torch"](room)
        keep()
        pieces = []  # these come through neither hook, while the worker stays busy
        for _ in range(room // (4 * MIB)):
            pieces.append(b"x" * (4 * MIB))
            torch.empty(60 * MIB, dtype=torch.uint8)
            time.sleep(0.02)
            if len(pieces) == (room - 80 * MIB) // (4 * MIB):  # well before the kernel would act
                assert private_memory() - at_first - len(pieces) * 4 * MIB < 30 * MIB
        return headroom.oom_kills()

    print(*items(work, timeout=0))


@pytest.mark.skipif(not LIMITER, reason="SHMPOOL_TEST_LIMITER is not set")
@pytest.mark.timeout(400)
def test_job_that_just_fits_a_real_limit_is_not_killed_for_what_a_worker_keeps():
    assert call(take_turns_with_all_of_the_memory, within=LIMITER, timeout=380)[0] == "0\n"
