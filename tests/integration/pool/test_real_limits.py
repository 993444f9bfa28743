"""A real cgroup and a real OOM killer.

SHMPOOL_TEST_LIMITER names a command that runs its arguments with 1 GiB of memory and no swap.
"""

import multiprocessing
import re
import sys
import time

import pytest
import torch

import shmpool
from real_limits import LIMITER, limited
from shmpool._base.runtime import runtime
from support import MIB, Numbered, call, check_epoch, items, loader

pytestmark = [
    pytest.mark.skipif(not LIMITER, reason="SHMPOOL_TEST_LIMITER is not set"),
    pytest.mark.timeout(400),
]


def keep_every_batch():
    free, kept = runtime.headroom().cgroup().available, []
    shmpool.enable()
    with pytest.raises(shmpool.OutOfSharedMemoryError) as caught:
        kept.extend(loader(Numbered(1000, 4 * MIB), 8, timeout=0))
    check_epoch(kept, 8 * len(kept))
    print(
        f"kills={runtime.headroom().oom_kills()} share={shmpool.stats().reserved_bytes / free:.2f}"
    )
    print(str(caught.value).rpartition("OutOfSharedMemoryError: ")[2])


def test_keeping_every_batch_ends_in_an_error_with_nobody_killed():
    out, _ = limited(keep_every_batch)
    assert "kills=0" in out and float(re.search(r"share=(\S+)", out)[1]) > 0.6
    assert "cgroup's memory limit of 1 GiB" in out and "Keep clones" in out


def keep_every_batch_on_stock():
    list(loader(Numbered(1000, 4 * MIB), 8, timeout=0))


def killed(function):
    """Check that the OOM killer ends the function, and return its stderr."""
    # Room in /dev/shm, so that memory runs out first; and a witness that starts after the kill.
    witness = (
        f"{sys.executable} -c 'import shmpool; print(shmpool._base.cgroups.headroom().oom_kills())'"
    )
    script = f'mount -t tmpfs -o size=4g shm /dev/shm && ! "$@" && {witness}'
    within = [*LIMITER, "unshare", "-m", "bash", "-c", script, "-"]
    out, err = call(function, within=within, timeout=380)
    print(out, err)
    assert int(out) > 0
    return err


def test_stock_is_killed_instead():
    killed(keep_every_batch_on_stock)


def ask_too_much():
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="cgroup"):
        shmpool.enable(size="4GiB")
    print(shmpool.stats().reserved_bytes, runtime.headroom().oom_kills())


def test_size_past_the_limit_raises():
    assert limited(ask_too_much)[0] == "0 0\n"


def reserve_over_page_cache(path):
    with open(path, "rb") as file:
        while file.read(MIB):
            pass
        source = runtime.headroom().cgroup().source
        with open(source.replace("max", "current").replace("limit_in", "usage_in")) as charged:
            assert int(charged.read()) > 950 * MIB
        shmpool.enable(size="500MiB")
    check_epoch(loader(Numbered(8, MIB)), 8)
    print(runtime.headroom().oom_kills())


def test_cgroup_full_of_page_cache_refuses_nothing(tmp_path):
    with open(tmp_path / "data", "wb") as file:
        file.truncate(1200 * MIB)
    assert limited(reserve_over_page_cache, str(tmp_path / "data")) == ("0\n", "")


def reserve_at_once():
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(8)

    def reserve():
        barrier.wait()
        try:
            shmpool.enable(size="200MiB")
        except shmpool.OutOfSharedMemoryError:
            print("refused", flush=True)
        barrier.wait()

    ranks = [context.Process(target=reserve) for _ in range(8)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    print([rank.exitcode for rank in ranks], runtime.headroom().oom_kills())


def test_eight_processes_that_reserve_at_once_kill_nobody():
    out, _ = limited(reserve_at_once, env={"LOCAL_WORLD_SIZE": "8"})
    assert out.count("refused") >= 4 and out.endswith(f"{[0] * 8} 0\n")


def leak_in_a_worker():
    leaked = []

    def leak(index):
        if index % 2:
            leaked.append(torch.ones(8 * MIB, dtype=torch.uint8))
            time.sleep(0.1)
        return index

    shmpool.enable()
    with pytest.raises(RuntimeError) as caught:
        list(items(leak, 1000, num_workers=2, timeout=0))
    print(caught.value)


def test_oom_kill_is_foretold_once_and_then_explained():
    out, err = limited(leak_in_a_worker)
    assert err.count("of the cgroup's memory limit of 1 GiB is in use") == 1
    assert "Most of the growth is in the workers" in err and "shmpool.share" not in err
    assert out.startswith("DataLoader worker (pid") and "oom_kill count rose by 1" in out
    assert "limit is 1 GiB" in out and "belongs to the workers" in out


class Annotations:
    """About 100 MiB of Python objects."""

    def __init__(self):
        self.records = [{"id": n, "caption": f"{n:0250}"} for n in range(200_000)]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return int(self.records[index]["caption"])


def read_annotations_with_twelve_workers():
    batches = loader(
        Annotations(), 1000, shuffle=True, num_workers=12, timeout=0, persistent_workers=True
    )
    total = 0
    for batch in (batch for _ in range(3) for batch in batches):
        total += batch.sum().item()
        if "memory" in runtime.warned:
            return  # at the limit, the kernel can spend minutes on evicting the libraries' code
    print(total)


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_job_that_stock_gets_killed_in_is_warned_and_finishes_when_shared():
    job = read_annotations_with_twelve_workers
    assert "heading for its limit" not in killed(job)
    out, err = limited(job, env={"SHMPOOL": "1"})
    assert out == "" and err.count("heading for its limit") == 1
    assert "growth is in the workers" in err and "`dataset.records`" in err
    shared = limited(job, env={"SHMPOOL": "1", "SHMPOOL_SHARE": "1"})
    assert shared == (f"{3 * sum(range(200_000))}\n", "")
