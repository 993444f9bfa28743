import collections.abc
import copy
import gc
import io
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import time
import tracemalloc
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import shmpool
from machines import GIB
from ranks import inode, run_ranks
from shmpool import SharedList
from support import MIB, check_epoch, loader, pattern, python, unchanged

FORK = multiprocessing.get_context("fork")


class Labelled(SharedList):
    def __init__(self, items, label):
        super().__init__(items)
        self.label = label


class Tagged(torch.Tensor):
    pass


def records(count):
    return ({"id": index, "name": "x" * (index % 7)} for index in range(count))


def size(shared):
    return os.fstat(shared._file.fd).st_size


def in_child(function):
    """Return the result of `function` in a forked child."""
    reader, writer = FORK.Pipe(duplex=False)
    child = FORK.Process(target=lambda: writer.send(function()))
    child.start()
    writer.close()
    try:
        return reader.recv()
    finally:
        child.join()


@pytest.mark.parametrize("count", [0, 1, 5])
def test_reads_like_the_list_that_it_was_built_from(count):
    plain, shared = list(records(count)), SharedList[dict](records(count))
    assert isinstance(shared, collections.abc.Sequence) and len(shared) == count
    assert list(shared) == plain and list(reversed(shared)) == plain[::-1]
    assert shared == plain and shared != [*plain, 0] and shared != [0] * (count or 1)
    for index, kind in itertools.product(range(-count, count), (int, np.int32, torch.tensor)):
        assert shared[kind(index)] == plain[index]
    for index in (count, -count - 1, np.int64(count), 2**70):
        with pytest.raises(IndexError, match=f"SharedList of {count} items"):
            shared[index]
    ends = [None, -9, -2, 0, 2, 9]
    for part in itertools.starmap(slice, itertools.product(ends, ends, [None, 2, -1, -3])):
        assert list(shared[part]) == plain[part] and list(shared[part][1:]) == plain[part][1:]


def test_arrays_of_indices_give_lists_and_other_indices_are_refused():
    shared = SharedList(list("abcd"))
    assert shared[np.array([3, -4])] == shared[[3, 0]] == shared[torch.tensor([3, 0])] == ["d", "a"]
    for index in ("a", 1.0, None, (0, 1), np.array([1.0]), np.array([True, False, True, True])):
        with pytest.raises(TypeError, match="SharedList"):
            shared[index]


def test_index_tensor_of_one_element_gives_a_list_as_longer_ones_do():
    shared = SharedList(list("abc"))
    assert shared[torch.tensor([1])] == ["b"] == shared[np.array([1])]
    assert shared[torch.tensor([[1]])] == [["b"]] and shared[torch.tensor(1)] == "b"
    with pytest.raises(TypeError, match="no mask"):
        shared[torch.tensor([True])]


@pytest.mark.parametrize("make", [SharedList, lambda x: SharedList.once_per_node(lambda: x)])
def test_source_that_would_lose_its_contents_is_refused(make):
    frame = pytest.importorskip("pandas").DataFrame({"a": [1]})
    for source, remedy in [({1: 2}, "SharedDict"), ("text", "splitlines"), (frame, "to_dict")]:
        with pytest.raises(TypeError, match=remedy):
            make(source)
    assert make({1: 2}.keys()) == [1] and make(frame["a"]) == [1]


def test_repr_is_short():
    assert (
        repr(SharedList([bytes(MIB)] * 2)) == "<SharedList of 2 items, in 2 MiB of shared memory>"
    )


def test_nothing_can_change_it():
    shared = SharedList([{"list": [1], "array": np.zeros(3), "tensor": torch.zeros(3)}])
    for value in shared[0].values():
        value[0] = 9
    assert [value[0] for value in shared[0].values()] == [1, 0, 0]
    with pytest.raises(TypeError):
        shared[0] = None
    with pytest.raises(PermissionError):
        os.pwrite(shared._file.fd, b"x", 0)
    with pytest.raises(PermissionError):
        os.ftruncate(shared._file.fd, 0)


def test_tensors_keep_their_values_and_form():
    grid = torch.arange(120.0).reshape(2, 3, 4, 5)
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    tensors = [
        *(grid, grid[1, 2, 3, 4], grid[:0], grid[:, 1, ::2], grid.bfloat16(), grid > 7),
        *(grid.contiguous(memory_format=torch.channels_last), torch.ones(1).expand(10**4, 100)),
        *(numbers.conj(), numbers.conj().imag, torch.ones(2, requires_grad=True)),
        *(torch.nn.Parameter(grid[0]), grid[1].as_subclass(Tagged), torch.eye(3).to_sparse()),
    ]
    shared = SharedList(tensors)
    for found, expected in zip(shared, tensors, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert (type(found), found.requires_grad) == (type(expected), expected.requires_grad)
    assert shared[6].is_contiguous(memory_format=torch.channels_last) and size(shared) < MIB


def test_arrays_arrive_as_their_own_pickles_would():
    grid, fixed = np.arange(24).reshape(4, 6), np.ones(3)
    fixed.flags.writeable = False
    arrays = [grid, grid.T, grid[:, ::2], grid[:0], np.array(2.5), grid > 3, grid + 1j, fixed]
    arrays += [grid.astype(each) for each in (">i4", "e", "q", "U2", "M8[s]", "i,f", object)]
    for found, array in zip(SharedList(arrays), arrays, strict=True):
        expected = pickle.loads(pickle.dumps(array, 5))
        np.testing.assert_array_equal(found, expected, strict=True)
        assert (found.flags.writeable, found.flags.aligned) == (expected.flags.writeable, True)
        assert found.strides == expected.strides or not found.size


def test_tensors_without_bytes_are_left_to_torch():
    lazy, meta = SharedList(
        [torch.nn.UninitializedParameter(), torch.empty(9, 3, device="meta")[1]]
    )
    assert torch.nn.parameter.is_lazy(lazy) and meta.is_meta and meta.shape == (3,)


def test_views_do_not_carry_their_storage_and_shared_tensors_are_copied():
    table = pattern(0, 4 * MIB).reshape(1024, 1024).share_memory_()
    named = table[2]
    named.note = "kept"
    views = [
        table[0],
        table[:0],
        table[:, 1],
        named,
        table[3].as_subclass(Tagged),
        table.numpy()[:, 4],
    ]
    shared, expected = SharedList(views), [view.tolist() for view in views]
    table.zero_()
    assert [view.tolist() for view in shared] == expected and size(shared) < 32 * 1024
    assert shared[3].note == "kept" and not shared[0].is_shared()


def test_building_keeps_no_second_copy():
    tracemalloc.start()
    try:
        shared = SharedList(bytes([index % 256]) * 10_001 for index in range(3000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * MIB
    assert all(item == bytes([index % 256]) * 10_001 for index, item in enumerate(shared))


def test_item_that_cannot_be_pickled_is_named():
    with pytest.raises(pickle.PicklingError, match="item 2"):
        SharedList([0, 1, lambda: 2])


def open_lists():
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [
        link
        for link in [*links, *Path("/proc/self/maps").read_text().splitlines()]
        if "shmpool-list" in link
    ]


def test_memory_goes_back_with_the_last_slice():
    gc.collect()
    before = len(open_lists())
    part = SharedList(range(5))[3:]
    assert list(part) == [3, 4] and len(open_lists()) > before
    del part
    assert len(open_lists()) == before


def test_list_that_does_not_fit_raises(machine):
    def fill_the_cgroup():
        for count in range(100):
            machine.group(GIB, charged=GIB - (20 - min(count, 20)) * MIB)
            yield bytes(MIB)

    machine.join(2)
    with pytest.raises(shmpool.OutOfSharedMemoryError, match=r"SharedList to 4 MiB.*cgroup"):
        SharedList(fill_the_cgroup())


def saved_and_loaded(shared):
    torch.save(shared, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_have_memory_of_their_own(duplicate):
    shared = Labelled(records(9), "train")[::-2]
    copied = duplicate(shared)
    assert (type(copied), copied.label, list(copied)) == (Labelled, "train", list(shared))
    assert inode(copied) != inode(shared)


def test_plain_pickle_outlives_the_process_that_made_it():
    made = in_child(lambda: pickle.dumps(SharedList([(pattern(7), 7)])))
    ((tensor, label),) = pickle.loads(made)
    assert torch.equal(tensor, pattern(7)) and label == 7


def test_handle_is_small_and_names_the_same_memory():
    shared = Labelled(records(5000), "train")
    for part in (shared, shared[::-1], shared[4000::-7], shared[5:9], shared[-9999::-1]):
        handle = ForkingPickler.dumps(part)
        received = pickle.loads(handle)
        assert len(handle) < 1000 and inode(received) == inode(shared)
        assert (received.label, list(received)) == ("train", list(part))


def test_handle_whose_descriptor_was_replaced_is_refused():
    shared, other = SharedList(list("ab")), SharedList(list("cd"))
    os.dup2(other._file.fd, shared._file.fd)
    with pytest.raises(OSError, match="has closed the descriptor"):
        pickle.loads(ForkingPickler.dumps(shared))


def test_closed_standard_streams_are_not_taken():
    def without_streams():
        os.closerange(0, 3)
        shared = SharedList(list("ab"))
        taken = [fd for fd in range(3) if os.path.exists(f"/proc/self/fd/{fd}")]
        received = pickle.loads(ForkingPickler.dumps(shared))
        return taken, received._file.fd > 2, list(received)

    assert in_child(without_streams) == ([], True, ["a", "b"])


class SameMemory:
    """A worker_init_fn, which also sends the list a second time beside the dataset."""

    def __init__(self, shared):
        self.part, self.inode = shared[1:], inode(shared)

    def __call__(self, _):
        assert inode(torch.utils.data.get_worker_info().dataset) == inode(self.part) == self.inode


@pytest.mark.parametrize(
    ("method", "pooled"),
    [
        ("fork", False),
        ("fork", True),
        ("spawn", True),
        pytest.param("spawn", False, marks=pytest.mark.long),
        pytest.param("forkserver", False, marks=pytest.mark.long),
        pytest.param("forkserver", True, marks=pytest.mark.long),
    ],
)
def test_is_a_dataset_that_workers_get_by_handle(no_pool_yet, method, pooled):
    if pooled:
        shmpool.enable(size="4MiB")
    shared = SharedList((pattern(index), index) for index in range(12))
    options = {"multiprocessing_context": method, "worker_init_fn": SameMemory(shared)}
    check_epoch(loader(shared, num_workers=1, **options), 12)


@pytest.mark.parametrize("pooled", [True, pytest.param(False, marks=pytest.mark.long)])
def test_more_lists_than_a_fork_server_passes_descriptors_reach_workers(no_pool_yet, pooled):
    if pooled:
        shmpool.enable(size="4MiB")
    lists = [SharedList([(pattern(index), index)]) for index in range(300)]
    options = {"multiprocessing_context": "forkserver", "worker_init_fn": SameFiles(lists)}
    check_epoch(loader(torch.utils.data.ConcatDataset(lists), 50, **options), 300)


class SameFiles:
    def __init__(self, lists):
        self.inodes = list(map(inode, lists))

    def __call__(self, _):
        assert list(map(inode, torch.utils.data.get_worker_info().dataset.datasets)) == self.inodes


def test_reading_every_item_copies_nothing_where_a_plain_list_is_copied():
    def growth(dataset):
        def private():
            return psutil.Process().memory_full_info().uss

        def read():
            gc.disable()
            before = private()
            assert sum(item["id"] for item in dataset) == 100_000 * 99_999 // 2
            return private() - before

        return in_child(read)

    assert growth(SharedList(records(100_000))) < growth(list(records(100_000))) / 20


def test_once_per_node_without_a_process_group_just_builds():
    assert SharedList.once_per_node(lambda: records(3)) == list(records(3))
    with pytest.raises(TypeError, match="without calling it"):
        SharedList.once_per_node([1, 2])


def test_one_rank_on_each_machine_builds_at_each_call(tmp_path):
    def work(rank):
        lists = [SharedList.once_per_node(lambda n=n: [rank] * n) for n in (2, 0, 1)]
        return [list(shared) for shared in lists], inode(lists[0])

    contents, inodes = zip(*run_ranks(tmp_path, "abab", work), strict=True)
    assert list(contents) == [[[0, 0], [], [0]], [[1, 1], [], [1]]] * 2
    assert inodes[:2] == inodes[2:] and inodes[0] != inodes[1]


def test_builder_that_raises_fails_every_rank_and_the_next_call_works(tmp_path):
    def work(rank):
        with pytest.raises(Exception) as caught:
            SharedList.once_per_node(lambda: (1 / (rank - 2 + n) for n in (1, 0)))
        return caught.value, list(SharedList.once_per_node(lambda: [rank]))

    errors, lists = zip(*run_ranks(tmp_path, "aabb", work), strict=True)
    assert list(map(type, errors)) == [RuntimeError, RuntimeError, ZeroDivisionError, RuntimeError]
    assert all("rank 2 raised" in str(errors[n]) for n in (0, 1, 3))
    assert "ZeroDivisionError" in str(errors[0]) and lists == ([0], [0], [2], [2])


@pytest.mark.parametrize(("machines", "leaves_a_child"), [("aaa", True), ("abbccc", False)])
def test_builder_that_dies_fails_every_rank(tmp_path, machines, leaves_a_child):
    def build():
        yield 1
        if dist.get_rank() == 0:
            if leaves_a_child:
                FORK.Process(target=time.sleep, args=(600,)).start()
            os.kill(os.getpid(), signal.SIGKILL)

    dead, *errors = run_ranks(tmp_path, machines, lambda _: len(SharedList.once_per_node(build)))
    assert dead is None
    assert all(isinstance(error, RuntimeError) and "died" in str(error) for error in errors)


def under_torchrun(directory):
    dist.init_process_group("gloo")
    shared = SharedList.once_per_node(lambda: ((os.getpid(), item) for item in records(50)))
    builders, items = zip(
        *loader(shared, None, collate_fn=unchanged, multiprocessing_context="fork"), strict=True
    )
    assert list(items) == list(records(50))
    Path(directory, str(dist.get_rank())).write_text(f"{set(builders)} {inode(shared)}")
    dist.destroy_process_group()


def test_ranks_of_torchrun_share_one_copy(tmp_path):
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch = ["-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1"]
    python(*launch, __file__, tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert (tmp_path / "0").read_text() == (tmp_path / "1").read_text()


if __name__ == "__main__":
    under_torchrun(sys.argv[1])
