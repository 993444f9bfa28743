import pytest
import torch

import shmpool
from machines import GIB
from support import MIB, Numbered, loader

pytestmark = pytest.mark.usefixtures("no_pool_yet")
both_versions = pytest.mark.parametrize("version", [1, 2])


def room(machine):
    found = machine.memory().cgroup()
    return found and (found.limit, found.available)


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


def test_growth_and_the_second_lane_check_headroom(machine):
    machine.join(2)
    machine.group(GIB, charged=0)
    shmpool.enable(size=0)
    machine.group(GIB, charged=GIB - 10 * MIB)
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="cgroup's memory limit"):
        next(iter(loader(Numbered(2, 4 * MIB), multiprocessing_context="fork")))
    assert torch.ones(100).share_memory_().is_shared()
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="for a shared tensor"):
        torch.UntypedStorage._new_shared(20 * MIB)
