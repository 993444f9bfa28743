"""A descriptor's number proves nothing: programs close descriptors and reuse their numbers."""

import contextlib
import gc
import os
from pathlib import Path

import pytest
import torch

import shmpool
from forked import fork, in_fork, succeeded
from support import Numbered, check, check_epoch, items, loader, pattern

pytestmark = pytest.mark.usefixtures("no_pool_yet")

TEXT = b"the helper's own data\n" * 1000


def load():
    check_epoch(loader(Numbered(8), multiprocessing_context="fork"), 8)


def drop(kept):
    kept.clear()
    gc.collect()


def ask(_):
    shmpool.stats()
    shmpool.trim()


ACTIONS = {
    "forks": lambda _: succeeded(fork(int)),
    "forks_a_child_that_drops_batches": lambda kept: succeeded(fork(lambda: drop(kept))),
    "drops_batches": drop,
    "asks_for_figures": ask,
    "shares_a_tensor": lambda _: pattern(0).share_memory_(),
    "runs_a_loader": lambda _: load(),
    "disables": lambda _: shmpool.disable(),
}


def reuse_every_number(directory, action, kept):
    highest = max(map(int, os.listdir("/proc/self/fd")))
    os.closerange(3, highest + 1)
    files = {}
    for number in range(highest + 8):
        (path := directory / str(number)).write_bytes(TEXT)
        files[os.open(path, os.O_RDWR)] = path
    assert ACTIONS[action](kept) is not False
    for fd, path in files.items():
        assert path.read_bytes() == TEXT, f"descriptor {fd} was written to"
        assert os.path.samestat(os.fstat(fd), path.stat()) and os.lseek(fd, 0, os.SEEK_CUR) == 0
        assert "lock:" not in Path(f"/proc/self/fdinfo/{fd}").read_text()


@pytest.mark.parametrize("action", ACTIONS)
def test_files_of_a_helper_that_reused_every_descriptor_are_left_alone(action, tmp_path):
    def job():
        shmpool.enable(size="4MiB")
        kept = list(loader(Numbered(4), multiprocessing_context="fork"))
        shared = pattern(1).share_memory_()
        gc.collect()  # Python's own pipes would close their numbers too.
        assert succeeded(fork(lambda: reuse_every_number(tmp_path, action, kept)))
        load()
        check_epoch(kept, 4)
        assert shared.equal(pattern(1))

    in_fork(job)


def test_files_of_a_workers_helper_are_left_alone(tmp_path):
    def make(index):
        kept = [shmpool.empty(1000)]
        (directory := tmp_path / str(index)).mkdir()
        action = ["forks", "drops_batches"][index]
        return succeeded(fork(lambda: reuse_every_number(directory, action, kept)))

    def job():
        shmpool.enable(size="4MiB")
        assert list(items(make, 2)) == [True, True]

    in_fork(job)


def targets_of(numbers):
    found = []
    for number in numbers:
        with contextlib.suppress(FileNotFoundError):
            found.append(os.readlink(f"/proc/self/fd/{number}"))
    return found


@pytest.mark.parametrize("closed", [[2], [0], [0, 1, 2]])
def test_writes_to_a_closed_standard_stream_reach_no_pool(closed):
    def job():
        for number in closed:
            os.close(number)
        shmpool.enable(size="4MiB")
        shared = torch.empty(0, dtype=torch.int32).set_(torch.UntypedStorage._new_shared(4096))
        shared.copy_(pattern(1))
        assert targets_of(closed) == []
        # Python's own pipes now take these numbers, as they do without shmpool.
        batches = iter(items(lambda _: targets_of(closed), 4))
        taken = next(batches) + targets_of(closed)
        assert not [target for target in taken if target.startswith(("/memfd:", "socket:"))]
        assert check((shared[None], shared[:1])) == [1]

    in_fork(job)


def test_forked_child_with_closed_standard_streams_gets_no_pool_on_them():
    def child():
        assert targets_of([0, 1]) == []

    def job():
        shmpool.enable(size="4MiB")
        kept = list(loader(Numbered(4), multiprocessing_context="fork"))
        os.close(0)
        os.close(1)
        assert succeeded(fork(child))
        assert targets_of([0, 1]) == []
        check_epoch(kept, 4)

    in_fork(job)
