import errno
import os
import resource

import pytest
import torch

import shmpool
from machines import GIB
from shmpool._base import _core
from support import MIB, Numbered, loader

pytestmark = pytest.mark.usefixtures("no_pool_yet")
both_versions = pytest.mark.parametrize("version", [1, 2])


def room(machine):
    found = machine.memory().cgroup()
    return found and (found.limit, found.available)


def doubt_of(found):
    return found.doubt and found.doubt.partition(",")[0]


def reserved_by(headroom):
    with open(_core.memfd("test"), "rb") as file:
        headroom.reserve(file.fileno(), 0, MIB, MIB)
        return os.fstat(file.fileno()).st_blocks * 512


@both_versions
def test_page_cache_is_headroom_and_shared_memory_is_not(machine, version):
    machine.join(version)
    machine.group(GIB, charged=GIB, cache=600 * MIB)
    assert room(machine) == (GIB, 600 * MIB)
    shmpool.enable(size="100MiB")
    assert shmpool.stats().reserved_bytes == 100 * MIB


@both_versions
def test_tightest_ancestor_binds(machine, version):
    machine.join(version, "/pod/job/step")
    machine.group(4 * GIB, charged=4 * GIB - MIB, path="pod")
    machine.group(2 * GIB, charged=GIB, path="pod/job")
    machine.group(None, charged=GIB, path="pod/job/step")
    assert room(machine) == (4 * GIB, MIB)


@both_versions
def test_container_that_sees_only_its_own_cgroup(machine, version):
    machine.join(version, "/docker/a:b c", mount_root=r"/docker/a:b\040c")
    machine.group(GIB, charged=MIB, path="")
    assert room(machine) == (GIB, GIB - MIB)


def test_v1_limit_of_an_unmounted_ancestor(machine):
    machine.join(1, "/pod/box", mount_root="/pod/box")
    machine.group(None, charged=MIB, path="", inherited=GIB)
    assert room(machine) == (GIB, GIB - MIB)


@both_versions
def test_kills_are_the_cgroups_under_a_limit_and_else_the_hosts(machine, version):
    machine.host(GIB, GIB, kills=5)
    machine.join(version)
    machine.group(None, charged=MIB, kills=2)
    assert (room(machine), machine.memory().oom_kills()) == (None, 5)
    machine.group(GIB, charged=MIB, kills=2)
    assert machine.memory().oom_kills() == 2


@both_versions
def test_size_past_the_limit_raises_and_changes_nothing(machine, version):
    machine.join(version)
    machine.group(GIB, charged=200 * MIB)
    with pytest.raises(shmpool.OutOfSharedMemoryError, match=r"4 GiB.*1 GiB has 824 MiB.*--memory"):
        shmpool.enable(size="4GiB")
    assert shmpool.stats() == shmpool.Stats()
    assert torch.multiprocessing.get_sharing_strategy() == "file_descriptor"


def test_machine_without_a_cgroup_is_bound_by_mem_available(machine):
    machine.host(8 * GIB, available=100 * MIB)
    with pytest.raises(
        shmpool.OutOfSharedMemoryError, match="machine's memory of 8 GiB has 100 MiB"
    ):
        shmpool.enable(size="200MiB")


def test_margin_grows_with_the_number_of_ranks(machine, monkeypatch):
    machine.join(2)
    machine.group(GIB, charged=GIB - 70 * MIB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(shmpool.OutOfSharedMemoryError):
        shmpool.enable(size="10MiB")
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    shmpool.enable(size="10MiB")


@pytest.mark.parametrize("ranks", ["-1", "-8", "0", "", "many", "1" * 30])
def test_number_of_ranks_that_makes_no_sense_counts_as_one(machine, monkeypatch, ranks):
    alone = machine.memory().spare(GIB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert machine.memory().spare(GIB) == alone
    monkeypatch.setenv("LOCAL_WORLD_SIZE", " 8 ")
    assert machine.memory().spare(GIB) < alone


def test_growth_and_other_sharing_check_headroom(machine):
    machine.join(2)
    machine.group(GIB, charged=0)
    shmpool.enable(size=0)
    machine.group(GIB, charged=GIB - 10 * MIB)
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="cgroup's memory limit"):
        next(iter(loader(Numbered(2, 4 * MIB), multiprocessing_context="fork")))
    assert torch.ones(100).share_memory_().is_shared()
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="of shared memory"):
        torch.UntypedStorage._new_shared(20 * MIB)


@both_versions
@pytest.mark.parametrize(
    ("path", "mount_root"), [("/task", "/../.."), ("/", "/../../.."), ("/../b/task", "/../..")]
)
def test_limit_is_found_from_a_new_cgroup_namespace(machine, version, path, mount_root):
    machine.join(version, path, mount_root)
    for job, limit, member in [("a", 3, f"{os.getpid()}0"), ("b", 2, os.getpid()), ("c", 1, 0)]:
        machine.group(limit * GIB, charged=MIB, path=f"slurm/{job}")
        machine.group(None, charged=MIB, path=f"slurm/{job}/task")
        machine.set("cgroup.procs", f"0\n{member}", path=f"slurm/{job}/task")
    assert room(machine) == (2 * GIB, 2 * GIB - MIB)


def test_search_for_our_cgroup_passes_over_one_that_cannot_be_read(machine):
    machine.join(2, "/", mount_root="/..")
    machine.group(GIB, charged=0, path="other")
    machine.set("cgroup.procs/unreadable", "", path="other")
    assert room(machine) is None


def test_process_outside_the_mounted_cgroup_does_not_take_its_limit(machine):
    machine.join(2, "/../elsewhere")
    machine.group(GIB, charged=0, path="")
    assert room(machine) is None


@pytest.mark.parametrize(
    ("hard", "high", "name"), [(None, GIB, "high"), (2 * GIB, GIB, "high"), (GIB, 2 * GIB, "max")]
)
def test_lower_of_memory_high_and_memory_max_is_the_limit(machine, hard, high, name):
    machine.join(2)
    machine.group(hard, charged=GIB + 50 * MIB, cache=150 * MIB)
    machine.set("memory.high", high)
    found = machine.memory().cgroup()
    assert (found.limit, found.available) == (GIB, 100 * MIB)
    assert found.source.endswith(f"job/memory.{name}") and found.throttles == (name == "high")


@pytest.mark.parametrize(
    ("unreclaimable", "available", "doubt", "doubtful"),
    [(0, 790, None, 0), (200, 590, "kernel memory", 210), (2000, 0, "kernel memory", 800)],
)
def test_v1_slab_is_headroom_as_far_as_it_is_surely_reclaimable(
    machine, unreclaimable, available, doubt, doubtful
):
    machine.host(
        64 * GIB, 60 * GIB, SReclaimable=GIB, SUnreclaim=unreclaimable * MIB, PageTables=10 * MIB
    )
    machine.join(1)
    machine.group(GIB, charged=GIB)
    machine.set("memory.kmem.usage_in_bytes", 800 * MIB)
    found = machine.memory().cgroup()
    assert (found.available, doubt_of(found)) == (available * MIB, doubt)
    assert found.doubtful == doubtful * MIB and not machine.memory().is_short()


def test_v1_kernel_memory_that_is_not_slab_is_not_headroom(machine):
    machine.host(64 * GIB, 60 * GIB, SReclaimable=5 * MIB)
    machine.join(1)
    machine.group(GIB, charged=GIB)
    machine.set("memory.kmem.usage_in_bytes", 800 * MIB)
    assert room(machine) == (GIB, 5 * MIB)


def test_zfs_cache_is_reported_beside_what_is_available(machine):
    machine.host(64 * GIB, available=100 * MIB)
    assert machine.memory().host().doubt is None and machine.memory().is_short()
    machine.zfs(size=32 * GIB, least=2 * GIB)
    found = machine.memory().host()
    assert (found.available, doubt_of(found), found.doubtful) == (
        100 * MIB,
        "ZFS's cache",
        30 * GIB,
    )
    assert not machine.memory().is_short()


def test_sandbox_without_statistics_claims_no_kill_count_and_doubts_its_usage(machine):
    machine.join(1)
    machine.set("memory.limit_in_bytes", GIB)
    machine.set("memory.usage_in_bytes", 900 * MIB)
    found = machine.memory().cgroup()
    assert (found.available, doubt_of(found), found.doubtful) == (
        124 * MIB,
        "page cache",
        900 * MIB,
    )
    assert machine.memory().oom_kills() is None


def test_check_off_refuses_nothing_and_still_reports(machine):
    machine.host(GIB, available=0)
    machine.join(2)
    machine.group(GIB, charged=GIB)
    with pytest.raises(shmpool.OutOfSharedMemoryError):
        reserved_by(machine.memory())
    unchecked = machine.memory(check=False)
    assert reserved_by(unchecked) >= MIB
    assert (unchecked.spare(MIB), unchecked.is_short()) == (2**64 - 1, False)
    assert unchecked.cgroup().limit == GIB


def test_machine_without_mem_available_works_with_the_check_off(machine):
    machine.host(GIB, available=None)
    with pytest.raises(OSError, match="SHMPOOL_MEMORY_CHECK=0"):
        machine.memory().host()
    assert machine.memory(check=False).host().limit == GIB


@pytest.mark.parametrize("tighter", ["cgroup", "host"])
def test_spare_is_what_a_reservation_may_take(machine, tighter):
    def leave(size):
        machine.host(GIB, available=size if tighter == "host" else GIB)
        machine.group(GIB, charged=GIB - size if tighter == "cgroup" else 0)

    machine.join(2)
    leave(7 * MIB)
    assert (machine.memory().spare(MIB), machine.memory().spare(2**62)) == (MIB, 0)
    assert reserved_by(machine.memory()) >= MIB
    leave(7 * MIB - 1024)
    assert machine.memory().spare(MIB) == MIB - 1024
    with pytest.raises(
        shmpool.OutOfSharedMemoryError, match={"host": "machine", "cgroup": "cgroup"}[tighter]
    ):
        reserved_by(machine.memory())


@both_versions
def test_memory_is_short_near_a_limit_but_not_for_page_cache(machine, version):
    machine.join(version)
    for charged, cache, short in [(800, 0, False), (1000, 0, True), (1000, 300, False)]:
        machine.group(GIB, charged=charged * MIB, cache=cache * MIB)
        assert machine.memory().is_short() == short


def test_no_descriptor_left_names_ulimit_and_no_file(machine):
    machine.join(2)
    machine.group(GIB, charged=GIB)
    memory, limits = machine.memory(), resource.getrlimit(resource.RLIMIT_NOFILE)
    for action in (machine.memory, memory.cgroup, memory.host):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            assert not memory.is_short()
            with pytest.raises(OSError) as caught:
                action()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        text = caught.value.strerror
        assert caught.value.errno == errno.EMFILE and text.startswith("shmpool could not ")
        assert "ulimit -n" in text and "/" not in text
