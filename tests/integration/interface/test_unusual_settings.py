"""Settings that are extreme, oddly spelled, or made in the wrong process."""

import os
import resource

import pytest
import torch
from torch.multiprocessing import set_sharing_strategy

import shmpool
from forked import in_fork
from machines import GIB
from support import MIB, Numbered, check_epoch, items, loader, pattern, python

pytestmark = pytest.mark.usefixtures("no_pool_yet")

IN_A_WORKER = {
    "enable": lambda _: shmpool.enable(),
    "enable_more": lambda _: shmpool.enable(size="32MiB", max_size="1GiB"),
    "enable_less": lambda _: shmpool.enable(size=0, max_size="1KiB"),
    "enable_elsewhere": lambda directory: shmpool.enable(directory=directory),
    "disable": lambda _: shmpool.disable(),
    "select_again": lambda _: [set_sharing_strategy(n) for n in ("file_descriptor", "shmpool")],
}


@pytest.mark.parametrize("action", IN_A_WORKER)
def test_worker_cannot_change_the_trainers_sizes(action, tmp_path):
    def make(index):
        IN_A_WORKER[action](tmp_path)
        return pattern(index, 16 * MIB if index else MIB)

    shmpool.enable(size="4MiB", max_size="8MiB")
    batches = iter(items(make, 2))
    assert torch.equal(next(batches), pattern(0, MIB))
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="max_size=8 MiB"):
        next(batches)
    shmpool.trim()
    assert shmpool.stats().reserved_bytes == 4 * MIB


@pytest.mark.parametrize("limit", [64 * MIB, 16 * MIB, 4 * MIB])
def test_default_size_shrinks_to_ulimit_f_but_a_given_size_does_not(limit):
    def job():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        with pytest.raises(shmpool.OutOfSharedMemoryError, match="ulimit -f"):
            shmpool.enable(size=2 * limit)
        shmpool.enable()
        check_epoch(loader(Numbered(40)), 40)
        assert shmpool.stats().allocations == 40
        assert torch.equal(pattern(1).share_memory_(), pattern(1))

    in_fork(job)


def test_default_size_shrinks_to_the_headroom(machine):
    machine.join(2)
    machine.group(GIB, charged=GIB - 40 * MIB)
    shmpool.enable()
    check_epoch(loader(Numbered(40), multiprocessing_context="fork"), 40)
    assert shmpool.stats().allocations == 40 and shmpool.stats().reserved_bytes < 8 * MIB


@pytest.mark.parametrize("by_variable", [False, True])
def test_directory_whose_name_is_not_utf_8_works(by_variable, tmp_path, monkeypatch):
    (directory := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    if by_variable:
        monkeypatch.setenv("SHMPOOL_DIR", str(directory))
    shmpool.enable(size="2MiB", max_size="2MiB", directory=None if by_variable else directory)
    check_epoch(loader(Numbered(8)), 8)
    assert shmpool.stats().allocations == 8
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="max_size"):
        list(items(lambda _: pattern(0, 4 * MIB)))


def test_impossible_directory_is_named_as_the_setting():
    for name in (os.fsdecode(b"/no/caf\xe9"), "/dev/shm\0", "/" + "x" * 5000):
        with pytest.raises(ValueError, match="shmpool: directory="):
            shmpool.enable(directory=name)


def test_absurd_size_gets_our_own_error_and_absurd_max_size_is_no_limit():
    shmpool.enable(size="2MiB")
    for size in (2**63, 2**64, 10**400, 10**5000, float("inf"), "1e400", "9" * 5000, "99999999p"):
        with pytest.raises((shmpool.OutOfSharedMemoryError, ValueError), match=r"^shmpool.*size"):
            shmpool.enable(size=size)
        assert shmpool.stats().reserved_bytes == 2 * MIB
        shmpool.enable(size="2MiB", max_size=size)
    check_epoch(loader(Numbered(2), num_workers=1), 2)


def test_absurd_request_in_a_worker_gets_our_own_error():
    shmpool.enable(size="2MiB")
    with pytest.raises(shmpool.OutOfSharedMemoryError):
        list(items(lambda _: shmpool.empty(2**62, dtype=torch.uint8)))


@pytest.mark.parametrize(
    "command",
    [
        ["doctor"],
        pytest.param(["doctor", "--json"], marks=pytest.mark.long),
        pytest.param(["status", "--json"], marks=pytest.mark.long),
    ],
    ids=" ".join,
)
def test_command_whose_reader_has_left_ends_quietly(command):
    within = ["bash", "-c", '"$@" | true', "-"]
    assert python("-m", "shmpool", *command, within=within) == ("", "")
