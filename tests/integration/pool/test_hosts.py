"""Real cgroup namespaces, limits and file systems.

The tests of limits need SHMPOOL_TEST_LIMITER, which test_real_limits.py describes. Its command
must also leave the limited process free to change its own cgroup.
"""

import itertools
import os
import shlex
import subprocess
from pathlib import Path

import pytest

import shmpool
from machines import GIB
from shmpool import SharedList
from shmpool._base import cgroups, directories
from support import MIB, Numbered, after, call, check_epoch, loader, run

LIMITER = shlex.split(os.environ.get("SHMPOOL_TEST_LIMITER", ""))
needs_limiter = pytest.mark.skipif(not LIMITER, reason="SHMPOOL_TEST_LIMITER is not set")


def limited(function, *arguments, within=()):
    out, _ = call(function, *arguments, within=[*LIMITER, *within], timeout=380)
    if out.startswith("skip: "):
        pytest.skip(out.removeprefix("skip: "))
    return out


def refuse_then_load(size):
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="cgroup"):
        shmpool.enable(size=size)
    shmpool.enable(size="16MiB")
    check_epoch(loader(Numbered(8, MIB)), 8)
    print(cgroups.headroom().cgroup().limit, cgroups.headroom().oom_kills())


@needs_limiter
@pytest.mark.timeout(400)
def test_limit_is_seen_from_a_new_cgroup_namespace():
    # More than the limit but less than the machine has, so only the cgroup can refuse it.
    assert limited(refuse_then_load, "1100MiB", within=["unshare", "-C"]) == f"{GIB} 0\n"


def stay_under_memory_high():
    high = Path(cgroups.headroom().cgroup().source).with_name("memory.high")
    if not high.exists():
        print("skip: only cgroup v2 has memory.high")
        return
    high.write_text(str(600 * MIB))
    assert cgroups.headroom().cgroup().throttles
    refuse_then_load("600MiB")


@needs_limiter
@pytest.mark.timeout(400)
def test_memory_high_is_a_limit():
    assert limited(stay_under_memory_high) == f"{600 * MIB} 0\n"


def reserve_over_cached_directory_entries():
    memory = cgroups.headroom()
    before = memory.cgroup().available
    usage = Path(memory.cgroup().source.replace("max", "current").replace("limit_in", "usage_in"))
    charged = int(usage.read_text())
    # The kernel caches each name that it did not find, which not every file system allows.
    folder = os.open("/sys", os.O_PATH)
    for number in range(400_000):
        os.access(f"{number:0200}", os.F_OK, dir_fd=folder)
    if int(usage.read_text()) - charged < 128 * MIB:
        print("skip: this kernel did not charge for the missing names")
        return
    assert before - memory.cgroup().available < 64 * MIB
    shmpool.enable(size=before - 200 * MIB)
    print(memory.oom_kills())


@needs_limiter
@pytest.mark.timeout(400)
def test_cached_directory_entries_are_headroom():
    assert limited(reserve_over_cached_directory_entries) == "0\n"


def build_an_endless_list():
    with pytest.raises(shmpool.OutOfSharedMemoryError, match=r"SharedList.*cgroup") as caught:
        SharedList(itertools.repeat(bytes(MIB // 3)))
    # Its memory is back, although the traceback is still alive.
    assert SharedList([bytes(MIB)] * 300)[-1] == bytes(MIB) and caught.tb
    print(cgroups.headroom().oom_kills())


@needs_limiter
@pytest.mark.timeout(400)
def test_shared_list_that_does_not_fit_raises_with_nobody_killed():
    assert limited(build_an_endless_list) == "0\n"


def check_directory(directory):
    try:
        shmpool.enable(directory=directory)
    except ValueError as error:
        print("refused:", error)
    assert not os.listdir(directory)


@pytest.mark.parametrize("kind", ["ramfs", pytest.param("hugetlbfs", marks=pytest.mark.long)])
def test_file_system_that_cannot_hold_a_pool_is_named_with_the_remedy(tmp_path, kind):
    unshare = ["unshare", "-m" if os.geteuid() == 0 else "-rm"]
    within = [*unshare, *after(f"mount -t {kind} none {shlex.quote(str(tmp_path))}")]
    if subprocess.run([*within, "true"], capture_output=True).returncode != 0:
        pytest.skip(f"this user may not mount {kind} in a namespace of its own")
    out, _ = call(check_directory, str(tmp_path), within=within)
    assert out.startswith("refused:") and f"is on {kind}," in out and "on tmpfs" in out


@pytest.mark.parametrize("kind", ["btrfs", "zfs"])
def test_copy_on_write_file_system_gets_a_warning(no_pool_yet, monkeypatch, caplog, kind):
    monkeypatch.setattr(directories, "_file_system", lambda _: kind)
    shmpool.enable(size="1MiB", directory="/dev/shm")
    [warning] = caplog.messages
    assert f"is on {kind}," in warning and "on tmpfs" in warning


def test_tmpfs_passes_in_silence(no_pool_yet, caplog):
    shmpool.enable(size="1MiB", directory="/dev/shm")
    assert caplog.messages == []


def test_ordinary_directory_passes_in_silence_and_stays_empty(no_pool_yet, caplog, tmp_path):
    if run("stat", "--file-system", "--format=%T", tmp_path)[0].strip() in ("btrfs", "zfs"):
        pytest.skip("the temporary directory is on a copy-on-write file system")
    (directory := tmp_path / os.fsdecode(b"not utf-8 \xff")).mkdir()
    shmpool.enable(size="1MiB", directory=directory)
    assert caplog.messages == [] and not list(directory.iterdir())
