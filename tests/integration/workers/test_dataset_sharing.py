"""Workers that are not forks get their dataset as on stock, and share its arrays."""

import collections
import copyreg
import dataclasses
import fcntl
import functools
import multiprocessing
import os
import pickle
import resource
import threading
from multiprocessing import reduction
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import get_worker_info

import shmpool
from carriers import CAN_MOVE
from forked import in_fork
from held_datasets import Holding, copies, workers
from machines import GIB
from support import FEW_CORES, MIB, after, call, pattern, small_shm, wait_until

LONG = pytest.mark.long
METHODS = pytest.mark.parametrize("method", ["forkserver", pytest.param("spawn", marks=LONG)])

pytestmark = [pytest.mark.usefixtures("pool"), pytest.mark.filterwarnings(FEW_CORES)]


def file_under(address):
    """The name and the inode of what is mapped there."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *name = line.split()
        if int(span.partition("-")[0], 16) <= address < int(span.partition("-")[2], 16):
            return "".join(name[:1]), int(inode)
    raise AssertionError


class Counted(Holding):
    pickles = 0

    def __getstate__(self):
        self.pickles += 1
        return vars(self)


class Spawning(Counted):
    """Each copy has a generator and noise of its own."""

    def __getstate__(self):
        seed = self.seeds.spawn(1)[0]
        self.changing[-1] = self.pickles // 2
        return super().__getstate__() | {"noise": np.random.default_rng(seed).random(MIB // 8)}


def own_and_common(dataset):
    dataset.twins[0][0] = 1
    values = dataset.pickles, dataset.noise[-1], dataset.changing[-1], dataset.twins[1][0]
    arrays = dataset.noise, dataset.changing, *dataset.twins
    return values, [file_under(each.ctypes.data)[1] for each in arrays]


@METHODS
def test_getstate_runs_for_each_worker_and_only_arrays_that_differ_are_stored_again(method):
    parts = {"changing": np.zeros(MIB // 8), "twins": [np.zeros(MIB // 8), np.zeros(MIB // 8)]}
    dataset = Spawning(own_and_common, seeds=np.random.SeedSequence(5), **parts)
    values, files = zip(*workers(dataset, 3, method), strict=True)
    seeds = np.random.SeedSequence(5).spawn(3)
    noise = [np.random.default_rng(seed).random(MIB // 8)[-1] for seed in seeds]
    assert values == ((1, noise[0], 0, 0), (2, noise[1], 0, 0), (3, noise[2], 1, 0))
    assert [len(set(each)) for each in zip(*files, strict=True)] == [3, 2, 1, 1]


class Registered:
    pickles = 0


class Inherited(Counted):
    pass


def count_and_reduce(part):
    part.pickles += 1
    return int, (part.pickles,)


@pytest.mark.parametrize("way", ["copyreg", "multiprocessing", "collate_fn", "object array"])
def test_every_kind_of_hook_runs_for_each_worker(way, monkeypatch):
    part, options = Registered() if way in ("copyreg", "multiprocessing") else Inherited(), {}
    table = copyreg.dispatch_table if way == "copyreg" else reduction.ForkingPickler._extra_reducers
    monkeypatch.setitem(table, Registered, count_and_reduce)
    dataset = Holding(part=np.array([part] * 999) if way == "object array" else [part])
    if way == "collate_fn":
        dataset, options = Holding(), {"collate_fn": functools.partial(isinstance_of, part)}
    assert len(list(workers(dataset, 2, **options))) == part.pickles == 2


def isinstance_of(part, _):
    return isinstance(part, Inherited)


class Meeting:
    """Unpickled only once every worker has come to it."""

    def __init__(self, folder):
        self.folder = folder

    def __setstate__(self, state):
        (state["folder"] / str(os.getpid())).touch()
        wait_until(lambda: len(os.listdir(state["folder"])) == 4)


def total(dataset):
    return len(dataset.data) + sum(map(int, dataset.tensors))


@METHODS
def test_trainer_waits_for_no_worker_and_workers_start_side_by_side(method, tmp_path):
    # Old releases of torch take a descriptor for each tensor.
    tensors = [torch.tensor(1) for _ in range(1000 if CAN_MOVE else 10)]
    dataset = Holding(total, meeting=Meeting(tmp_path), data=bytes(MIB), tensors=tensors)
    batches = iter(workers(dataset, 3, method))
    (tmp_path / "trainer").touch()
    assert list(batches) == [MIB + len(tensors)] * 3


def read_all(dataset):
    return int(dataset.array.sum()), file_under(dataset.array.ctypes.data), anonymous_memory()


def anonymous_memory():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def test_eight_workers_hold_one_copy_which_goes_with_them():
    [(_, _, without)] = workers(Holding(read_all, array=np.ones(1, np.uint8)), 1)
    batches = iter(workers(Holding(read_all, array=np.ones(64 * MIB, np.uint8)), 8))
    sums, files, sizes = zip(*(next(batches) for _ in range(8)), strict=True)
    assert set(sums) == {64 * MIB} and max(sizes) < without + 16 * MIB
    assert len(set(files)) == 1
    assert copies(worker.pid for worker in batches._workers) == {files[0][1]}
    assert not copies()


def files_under_columns(dataset):
    addresses = [dataset.frame[name].to_numpy().ctypes.data for name in dataset.frame]
    addresses += [column.chunk(0).buffers()[-1].address for column in dataset.table.columns]
    return {file_under(each) for each in addresses}, dataset.table["text"][-1].as_py()


def test_columns_of_frames_and_tables_are_shared():
    pandas, arrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    columns = {"n": np.arange(9999), "x": np.ones(9999), "time": np.arange(9999).astype("M8[s]")}
    table = arrow.table(columns | {"text": np.arange(9999).astype(str)})
    dataset = Holding(files_under_columns, frame=pandas.DataFrame(columns), table=table)
    first, second = workers(dataset)
    [(name, _)] = first[0]
    assert first == second and name == "/memfd:shmpool-dataset" and first[1] == "9998"


def write_everywhere(dataset):
    worker = get_worker_info().id
    dataset.array[worker] = dataset.tensor[worker] = 1 + worker
    with dataset.lock:
        dataset.value.value += 1
    dataset.queue.put(worker)
    dataset.pipe.send(pattern(worker) if CAN_MOVE else [worker])
    dataset.barrier.wait(60)
    return dataset.array[:2].tolist(), dataset.tensor[:2].tolist(), dataset.records[worker]


@METHODS
def test_write_to_an_array_is_private_and_all_that_stock_shares_is_shared(method):
    context = multiprocessing.get_context(method)
    reader, writer = context.Pipe(duplex=False)
    parts = {"lock": context.Lock(), "value": context.Value("i"), "queue": context.Queue()}
    parts |= {
        "barrier": context.Barrier(2),
        "pipe": writer,
        "records": shmpool.SharedList(["a", "b"]),
    }
    dataset = Counted(write_everywhere, array=np.zeros(MIB), tensor=torch.zeros(MIB), **parts)
    assert list(workers(dataset, 2, method)) == [([1, 0], [1, 2], "a"), ([0, 2], [1, 2], "b")]
    assert not dataset.array.any() and dataset.tensor[:2].tolist() == [1, 2]
    assert (dataset.value.value, dataset.pickles) == (2, 2)
    assert {dataset.queue.get(timeout=30) for _ in range(2)} == {0, 1}
    assert {int(reader.recv()[0]) for _ in range(2)} == {0, 1}


def note_in_manager(dataset):
    dataset.notes.append(get_worker_info().id)


@LONG
def test_managers_proxy_works_and_outlives_the_workers():
    with multiprocessing.get_context("spawn").Manager() as manager:
        dataset = Holding(note_in_manager, notes=manager.list())
        for _ in range(2):
            list(workers(dataset))
        assert sorted(dataset.notes) == [0, 0, 1, 1]


class OwnDescriptor:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return read_descriptor, (reduction.DupFd(self.file.fileno()),)


def read_descriptor(duplicate):
    return os.pread(duplicate.detach(), 9, 0)


class OwnMessage:
    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return pickle.loads, (bytes(reduction.ForkingPickler.dumps(self.tensor)),)


def the_part(dataset):
    return list(map(int, dataset.part))


@METHODS
@pytest.mark.parametrize("kind", ["descriptor", "message"])
def test_reducer_whose_result_is_good_for_one_child_runs_for_each(kind, method, tmp_path):
    (tmp_path / "file").write_bytes(b"\1\2")
    with open(tmp_path / "file") as file:
        part = OwnDescriptor(file) if kind == "descriptor" else OwnMessage(torch.tensor([1, 2]))
        dataset = Counted(the_part, part=part)
        assert list(workers(dataset, 3, method)) == [[1, 2]] * 3 and dataset.pickles == 3


def length_of_part(dataset):
    return len(dataset.part)


@pytest.mark.parametrize("kind", [collections.deque, dict])
def test_container_that_another_thread_is_filling_is_pickled_as_on_stock(kind):
    def fill():
        while not done.wait(0.0001):
            part.append(0) if kind is collections.deque else part.setdefault(len(part))

    # Stock's pickler lets no other thread run while it reads arrays.
    part, done = kind({n: np.ones(MIB // 8) for n in range(20)}.items()), threading.Event()
    (thread := threading.Thread(target=fill)).start()
    try:
        [length] = workers(Holding(length_of_part, first=np.ones(1), part=part), 1)
    finally:
        done.set()
        thread.join()
    assert 20 <= length <= len(part)


def test_program_that_has_put_in_its_own_pickler_keeps_it(monkeypatch):
    class Lenient(reduction.ForkingPickler):
        def reducer_override(self, value):
            return (list, ([7],)) if value is part else NotImplemented

    part = threading.Lock()
    monkeypatch.setattr(reduction, "ForkingPickler", Lenient)
    assert list(workers(Holding(the_part, part=part))) == [[7], [7]]


def load_under_a_file_size_limit():
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 * MIB, 16 * MIB))
    shmpool.enable(size="1MiB")
    counted = Counted(read_all, array=np.ones(20 * MIB, np.uint8))
    for dataset in (Holding(read_all, array=counted.array), counted):
        [(found, _, _)] = workers(dataset, 1)
        assert found == 20 * MIB and shmpool.stats().reserved_bytes
    assert counted.pickles == 1


@LONG
def test_dataset_that_is_larger_than_ulimit_f_goes_as_on_stock():
    call(load_under_a_file_size_limit)


def corners(dataset):
    found = [(int(each.flat[0]), int(each.flat[-1])) for each in dataset.arrays]
    for each in dataset.arrays:
        each.flat[0] = 99
    return found, {file_under(each.ctypes.data)[1] for each in dataset.arrays}


def test_memmap_larger_than_memory_goes_by_its_file_though_that_was_replaced(tmp_path):
    path, rows = tmp_path / "sparse", psutil.virtual_memory().total // MIB * 2
    made = np.memmap(path, np.uint8, "w+", shape=(rows, MIB))
    made[0, :2], made[1, 0], made[-1, -1] = (1, 2), 3, 4
    whole, inode = np.memmap(path, np.uint8, "r", shape=made.shape), path.stat().st_ino
    path.unlink()
    path.write_bytes(bytes(MIB))
    dataset = Holding(corners, arrays=[whole, whole[1:], whole[:, 1:], whole[:99]])
    assert list(workers(dataset)) == [([(1, 4), (3, 4), (2, 4), (1, 0)], {inode})] * 2
    assert whole[0, 0] == 1


def sparse_memmap(path, size):
    np.memmap(path, np.uint8, "w+", shape=size)[-1] = 7
    return np.memmap(path, np.uint8, "r")


def ends(dataset):
    return [int(each[-1]) for each in dataset.arrays]


@METHODS
@pytest.mark.parametrize("other", [80 * MIB, psutil.virtual_memory().total], ids=["fits", "huge"])
def test_workers_keep_their_bytes_when_a_memmaps_file_is_saved_again(other, method, tmp_path):
    paths = [tmp_path / "other", tmp_path / "labels"]
    dataset = Holding(ends, arrays=list(map(sparse_memmap, paths, [other, MIB])))
    batches = workers(dataset, 1, method, persistent_workers=True)
    assert list(batches) == [[7, 7]]
    for path in paths if other == 80 * MIB else paths[1:]:
        path.write_bytes(b"new")
    assert list(batches) == [[7, 7]]


def map_a_file_on_a_read_only_mount(folder):
    shmpool.enable(size="4MiB")
    path = Path(folder, "data")
    dataset = Holding(corners, arrays=[np.memmap(path, np.uint8, "r")])
    assert list(workers(dataset, 1)) == [([(0, 7)], {path.stat().st_ino})]


@LONG
def test_memmap_that_the_trainer_cannot_write_to_goes_by_its_file(tmp_path):
    small_shm()  # which skips the test if nothing may be mounted
    sparse_memmap(tmp_path / "data", 80 * MIB)
    within = ["unshare", "-rm", *after(f"mount --bind -o ro {tmp_path} {tmp_path}")]
    call(map_a_file_on_a_read_only_mount, str(tmp_path), within=within)


@METHODS
@pytest.mark.parametrize("size", [MIB, psutil.virtual_memory().total], ids=["small", "huge"])
def test_trainer_keeps_its_lock_on_a_memmaps_file(size, method, tmp_path):
    def try_to_lock():
        with pytest.raises(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    dataset = Holding(ends, arrays=[sparse_memmap(tmp_path / "data", size)])
    with open(tmp_path / "data", "r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        assert list(workers(dataset, 1, method)) == [[7]]
        in_fork(try_to_lock)


def test_hundreds_of_memmaps_and_lists_pass_a_fork_server_beside_many_pipes(tmp_path):
    size = psutil.virtual_memory().total // 100
    arrays = [sparse_memmap(tmp_path / str(number), size) for number in range(260)]
    arrays += [shmpool.SharedList([number]) for number in range(260)]
    dataset = Holding(ends, arrays=arrays, pipes=[multiprocessing.Pipe() for _ in range(40)])
    assert list(workers(dataset, 1)) == [[7] * 260 + list(range(260))]


class Weighing:
    """Unpickled last, when it notes the memory that the worker's pickle still takes."""

    def __reduce__(self):
        return size_of_pickle, ()


def size_of_pickle():
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [512 * link.stat().st_blocks for link in links if "-pickle" in os.readlink(link)]


def test_pickle_that_is_made_for_one_worker_is_freed_as_it_is_read():
    dataset = Holding(the_part, texts=[f"{n:1000}" for n in range(16_000)], part=Weighing())
    for [size] in workers(dataset):
        assert size < 2 * MIB


@pytest.mark.parametrize("make", [functools.partial(np.ones, dtype=np.uint8), bytes])
def test_dataset_that_does_not_fit_is_named_with_its_whole_size(machine, make):
    machine.join(2)
    machine.group(GIB, charged=GIB - 30 * MIB)
    dataset = Holding(parts=[make(20 * MIB) for _ in range(3)])
    words = r"copy the dataset, a Holding of 60 MiB .*cgroup's memory limit.*mmap_mode"
    with pytest.raises(shmpool.OutOfSharedMemoryError, match=words):
        iter(workers(dataset))


def test_tensor_that_does_not_fit_is_not_called_unpicklable(machine):
    machine.join(2)
    machine.group(GIB, charged=GIB - 30 * MIB)
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="60 MiB") as caught:
        iter(workers(Holding(tensor=torch.empty(60 * MIB, dtype=torch.uint8))))
    assert "pickle" not in str(caught.value)


@dataclasses.dataclass
class Compose:
    transforms: list


@dataclasses.dataclass(slots=True)
class Slotted:
    inner: object


class Refusing:
    def __getstate__(self):
        raise ValueError("an open file")


class Making:
    def __getstate__(self):
        return threading.Lock()


def local_object():
    class Local:
        pass

    return Local()


@pytest.mark.filterwarnings("ignore:Got pickle error")
@pytest.mark.parametrize(
    ("make", "path", "remedy"),
    [
        (lambda: Compose([abs, 1, lambda x: x]), "dataset.transform.transforms[2], the fu", "top"),
        (lambda: {"a": Slotted((threading.Lock(),))}, "dataset.transform['a'].inner[0],", "getst"),
        (lambda: functools.partial(abs, key=local_object()), ".keywords['key'],", "its class"),
        (lambda: collections.defaultdict(lambda: 0), "transform.default_factory,", "partial"),
        (lambda: np.array([1, Refusing()]), "dataset.transform.flat[1],", "each worker"),
        (Making, "type lock that a __getstate__", "each worker"),
    ],
)
def test_part_that_cannot_be_pickled_is_named_in_stocks_exception(make, path, remedy):
    dataset = Holding(before=[Compose([np.ones(MIB)])], transform=make())
    with pytest.raises(Exception) as stock:
        pickle.dumps(dataset)
    with pytest.raises(stock.type) as caught:
        iter(workers(dataset))
    first, words = str(caught.value).split("\n")
    assert (caught.type, first) == (stock.type, str(stock.value))
    assert path in words and remedy in words and "multiprocessing_context='fork'" in words


@pytest.mark.filterwarnings("ignore:Got pickle error")
@pytest.mark.parametrize("name", ["collate_fn", "worker_init_fn"])
def test_function_that_cannot_be_pickled_is_named_with_its_line(name):
    with pytest.raises(Exception, match=rf"pickle {name}, the function \S+ \({__file__}, line"):
        iter(workers(Holding(), **{name: lambda _: 0}))
