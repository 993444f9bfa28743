"""`shmpool.once_per_node`: one rank on a machine builds a dataset, and all there use that copy."""

import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shmpool
from ranks import inode, run_ranks
from support import MIB, loader, place_of, python, unchanged


class Corpus:
    def __init__(self, count=3000, size=MIB):
        self.builder = os.getpid()
        self.records = [{"id": n, "text": f"{n:0400}"} for n in range(count)]
        self.array = np.arange(size // 8).reshape(-1, 64)
        self.tensor = torch.arange(size // 8)

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index]["id"], int(self.array.flat[index]), int(self.tensor[index])

    def places(self):
        addresses = self.array.ctypes.data, self.tensor.data_ptr()
        return os.fstat(self.records._store.file.fd).st_ino, *map(place_of, addresses)


def test_without_a_process_group_it_builds_and_shares():
    dataset = shmpool.once_per_node(Corpus)
    assert isinstance(dataset.records, shmpool.SharedList) and dataset[5] == (5, 5, 5)
    assert type(shmpool.once_per_node(Corpus, skip=["records"]).records) is list
    with pytest.raises(TypeError, match="without calling it"):
        shmpool.once_per_node(dataset)


def test_ranks_of_a_machine_have_one_copy_and_their_writes_stay_their_own(tmp_path):
    def work(rank):
        dataset = shmpool.once_per_node(Corpus)
        assert type(dataset) is Corpus and dataset[2999] == (2999, 2999, 2999)
        dataset.array.flat[rank] = dataset.tensor[rank] = -1
        shmpool.once_per_node(int)  # by now every rank has written
        expected = [-1 if n == rank else n for n in range(3)]
        assert dataset.array.flat[:3].tolist() == dataset.tensor[:3].tolist() == expected
        return dataset.builder, dataset.places()

    first, second, third = run_ranks(tmp_path, "aab", work)
    assert first == second and first[0] != third[0] and first[1] != third[1]


def test_views_files_and_shared_parts_arrive_as_they_were(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(50_000))

    def parts():
        grid, line = np.arange(6000.0).reshape(10, 20, 30), torch.arange(6000).bfloat16()
        fixed = np.arange(6000).astype("M8[s]")
        fixed.flags.writeable = False
        return {
            "grid": grid,
            "part": grid[::-1, 3],
            "turned": grid.transpose(1, 2, 0).copy("K"),
            "windows": np.lib.stride_tricks.sliding_window_view(np.arange(5000), 1000),
            "fixed": fixed,
            "objects": np.array([[1], None] * 999, object),
            "tiny": np.ones(2),
            "line": line,
            "odd": line[1::2],
            "sparse": torch.eye(99).to_sparse(),
            "empty": torch.ones(0),
            "epoch": torch.zeros(1).share_memory_(),
            "file": np.load(tmp_path / "rows.npy", mmap_mode="r")[7:],
        }

    def work(rank):
        found = shmpool.once_per_node(lambda: parts() | {"list": shmpool.SharedList(["a", "b"])})
        for name, expected in parts().items():
            assert type(found[name]) is type(expected), name
            if isinstance(expected, torch.Tensor):
                torch.testing.assert_close(found[name], expected, rtol=0, atol=0, check_stride=True)
            else:
                np.testing.assert_array_equal(found[name], expected, strict=True)
                assert found[name].strides == expected.strides, name
                assert found[name].flags.writeable == expected.flags.writeable, name
        found["grid"][9, 3, 0] = found["line"][1] = -1
        assert found["part"][0, 0] == found["odd"][0] == -1 and found["epoch"].is_shared()
        assert place_of(found["file"].ctypes.data)[0] == (tmp_path / "rows.npy").stat().st_ino
        return list(found["list"]), inode(found["list"])

    first, second = run_ranks(tmp_path, "aa", work)
    assert first == second and first[0] == ["a", "b"]


class LoadsOnlyInRankZero:
    def __reduce__(self):
        return fail_unless_rank_zero, ()


def fail_unless_rank_zero():
    return [0][dist.get_rank()]


@pytest.mark.parametrize(
    ("build", "kinds", "words"),
    [
        (lambda: 1 / 0, [ZeroDivisionError, RuntimeError], "division by zero"),
        (lambda: [lambda: 0], [pickle.PicklingError, RuntimeError], "Leave that part out"),
        (LoadsOnlyInRankZero, [RuntimeError, IndexError], "out of range"),
    ],
    ids=["build", "pickle", "load"],
)
def test_failure_in_one_rank_fails_all_and_the_next_call_works(tmp_path, build, kinds, words):
    def work(_):
        with pytest.raises(Exception, match=words) as caught:
            shmpool.once_per_node(build)
        return caught.type, shmpool.once_per_node(dist.get_rank)

    assert run_ranks(tmp_path, "aa", work) == [(kind, 0) for kind in kinds]


def test_builder_that_dies_fails_the_others(tmp_path):
    def work(_):
        return shmpool.once_per_node(lambda: os.kill(os.getpid(), signal.SIGKILL))

    dead, error = run_ranks(tmp_path, "aa", work)
    assert dead is None and type(error) is RuntimeError and "rank 0 died" in str(error)


def be_a_rank(rank, directory, launcher):
    store = {"init_method": f"file://{directory}/store", "rank": rank, "world_size": 2}
    dist.init_process_group("gloo", **store if launcher == "mp.spawn" else {})
    dataset = shmpool.once_per_node(Corpus)
    batches = loader(dataset, 500, collate_fn=unchanged, multiprocessing_context="fork")
    assert [each for batch in batches for each in batch] == [(n, n, n) for n in range(3000)]
    Path(directory, str(rank)).write_text(f"{dataset.builder} {dataset.places()}")
    dist.destroy_process_group()


@pytest.mark.parametrize("launcher", [pytest.param("torchrun", marks=pytest.mark.long), "mp.spawn"])
def test_ranks_of_a_launcher_share_one_copy(tmp_path, launcher):
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    torchrun = ["-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1"]
    start = torchrun if launcher == "torchrun" else []
    python(*start, __file__, tmp_path, launcher, env={"GLOO_SOCKET_IFNAME": "lo", "SHMPOOL": "1"})
    assert (tmp_path / "0").read_text() == (tmp_path / "1").read_text()


if __name__ == "__main__":
    if "RANK" in os.environ:
        be_a_rank(int(os.environ["RANK"]), *sys.argv[1:])
    else:
        torch.multiprocessing.spawn(be_a_rank, tuple(sys.argv[1:]), nprocs=2)
