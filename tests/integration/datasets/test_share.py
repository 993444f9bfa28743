"""`shmpool.share`: what it replaces, what it leaves, and how the result reads."""

import collections
import copy
import dataclasses
import functools
import gc
import io
import os
import pickle
import random
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

import shmpool
from forked import Warnings, in_fork, shared_bytes
from machines import GIB
from shmpool import SharedDict, SharedList, share
from shmpool._base import log
from support import MIB, loader, unchanged

COUNT = 3000
Pair = collections.namedtuple("Pair", "first second")
pytestmark = pytest.mark.usefixtures("no_pool_yet")


def records(count=COUNT):
    return [{"id": n, "text": f"{n:0400}", "box": [n / 2, n / 3]} for n in range(count)]


def is_shared(value):
    return isinstance(value, SharedList | SharedDict)


class Records(Dataset):
    def __init__(self, items=None):
        self.items = records() if items is None else items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Slotted:
    __slots__ = ("items", "unset")


@dataclasses.dataclass(frozen=True)
class Frozen:
    items: list


@pytest.fixture
def logged(monkeypatch):
    lines = []
    monkeypatch.setenv("SHMPOOL_LOG", "1")
    monkeypatch.setattr(log, "info", lines.append)
    return lines


def test_containers_are_found_at_any_depth_and_stay_one_object():
    inner, slotted = Records(), Slotted()
    dataset = Subset(ConcatDataset([Records(), inner]), range(2 * COUNT))
    slotted.items = inner.items
    inner.others = {"a": [slotted, Frozen(inner.items)], "b": (Pair(inner.items, records()), 5)}
    inner.same_pair, inner.loop = inner.others["b"][0], dataset
    assert share(dataset) is dataset
    pair = inner.others["b"][0]
    assert all(map(is_shared, (dataset.dataset.datasets[0].items, inner.items, pair.second)))
    assert inner.items is slotted.items is inner.others["a"][1].items is pair.first
    assert type(pair) is Pair and pair is inner.same_pair
    assert [dataset[n] for n in range(2 * COUNT)] == 2 * records()


def test_many_small_parts_are_shared_in_one_file():
    dataset = ConcatDataset([Records(records(70)) for _ in range(150)])
    before = psutil.Process().num_fds()
    share(dataset)
    assert all(is_shared(part.items) for part in dataset.datasets)
    assert psutil.Process().num_fds() <= before + 1 and dataset[-1] == records(70)[-1]


def test_second_call_does_nothing():
    dataset = share(Records())
    items, before = dataset.items, shared_bytes()
    assert share(dataset).items is items is share(items) and shared_bytes() <= before


def outcome(expression, value):
    names = {"x": value, "copy": copy, "np": np, "pickle": pickle, "random": random, "torch": torch}
    try:
        result = eval(expression, names | {"abc": collections.abc})
    except (IndexError, KeyError, TypeError, ValueError) as error:
        return type(error)
    return type(result), result


ANY = """len(x); bool(x); repr(x); list(x); list(reversed(x)); x == x; x == copy.copy(x); x != 5
    copy.copy(x) == x; copy.copy(x); copy.deepcopy(x); pickle.loads(pickle.dumps(x, 2)); hash(x)
    [isinstance(x, k) for k in (list, tuple, dict, abc.MutableSequence, abc.MutableMapping)]"""
SEQUENCES = """x[5]; x[-1]; x[np.int8(3)]; x[torch.tensor([3])]; x[True]; x[len(x)]; x[2**70]
    x['a']; x[1.0]; x[[1]]; x[3:9]; x[::-5]; x[:0]; x + x; x + [1]; [1] + x; x + (1,); (1,) + x
    x * 2; 2 * x; x < x[:-1]; x >= x[:-1]; x == list(x); x == tuple(x); x.index(1007); x.index(-1)
    x.index(1007, 8); x.index(1007, 2, 9); x.index(x[-2], -3); x.count(1007); 1007 in x; 3 in x
    random.Random(0).sample(x, 5); random.Random(0).choice(x); np.array(x).tolist(); sum(x)
    np.array(x).dtype; torch.tensor(x).tolist(); sorted(x); [*x]; type(x)(x[:2]); set(x)
    np.arange(10**5)[x, ...].sum()"""
MAPPINGS = """x[5]; x[5.0]; x[np.int64(5)]; x[[]]; x.get(5); x.get(-1); x.get(-1, 0); 5 in x
    list(x.items()); list(x.values()); list(reversed(x.items())); list(reversed(x.keys())); dict(x)
    x.keys() & {1, -1}; x | {-1: 0}; {-1: 0, 5: 0} | x; {**x}; x.copy(); x.setdefault(5)
    -1 in x; x[-1]"""


@pytest.mark.parametrize(
    ("make", "expressions"),
    [
        (lambda: [*range(1000, 31_000)], SEQUENCES + "; x.copy()"),
        (lambda: (*range(1000, 31_000),), SEQUENCES),
        (lambda: dict(enumerate(records())), MAPPINGS),
        (lambda: collections.defaultdict(list, enumerate(records())), MAPPINGS),
    ],
    ids=["list", "tuple", "dict", "defaultdict"],
)
def test_reading_acts_as_before(make, expressions):
    plain, shared = make(), share(make())
    assert is_shared(shared)
    for expression in f"{ANY};{expressions}".replace("\n", ";").split(";"):
        assert outcome(expression.strip(), shared) == outcome(expression.strip(), plain), expression


def test_copy_or_saved_file_of_the_dataset_has_ordinary_containers():
    dataset = Records()
    dataset.again = dataset.items
    torch.save(share(dataset), saved := io.BytesIO())
    assert b"shmpool" not in saved.getvalue()
    saved.seek(0)
    for each in (copy.deepcopy(dataset), torch.load(saved, weights_only=False)):
        assert type(each.items) is list and each.items == records() and each.again is each.items


def test_items_keep_their_types_and_values():
    def make(n):
        parts = (torch.arange(n, n + 9).reshape(3, 3).T, np.arange(n, n + 3), Path(f"/data/{n}"))
        return Pair(parts, Frozen([n, None, b"x", {n}]))

    for n, (parts, frozen) in enumerate(share(Records(list(map(make, range(COUNT))))).items[:50]):
        assert torch.equal(parts[0], make(n)[0][0]) and parts[0].stride() == (1, 3)
        assert parts[1].tolist() == [n, n + 1, n + 2] and parts[1].flags.writeable
        assert (parts[2], frozen) == (Path(f"/data/{n}"), make(n)[1])


def test_item_of_several_containers_is_stored_once():
    items = records(6000)
    gc.collect()
    before, alone = shared_bytes(), share(list(items))
    once = shared_bytes() - before
    groups = {n: items[n::600] for n in range(600)}
    index = SimpleNamespace(groups=dict(groups), items=items, by_id=dict(enumerate(items)))
    share(index)
    assert all(map(is_shared, vars(index).values())) and shared_bytes() - before < 2.2 * once
    assert (index.groups, index.items, index.by_id) == (groups, alone, dict(enumerate(items)))


class Closes:
    def __del__(self):
        pass


class HidesItsLock:
    def __init__(self):
        self.lock = threading.Lock()

    def __getstate__(self):
        return {}


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


class Settings:
    scale = 1


def with_each(make):
    return lambda: [record | {"extra": make()} for record in records()]


def with_last(make):
    """No sample has it, so it shows only after most of the list has been written."""
    return lambda: [*records(2 * COUNT), make()]


def windows():
    signal = torch.zeros(MIB)
    return [signal[n : n + 10_000] for n in range(COUNT)]


LEFT = {
    "cache": (lambda: [*records(500), *[None] * 200_000], "cache"),
    "counters": (lambda: [0] * 200_000, "cache"),
    "empty lists": (lambda: [[] for _ in range(30_000)], "cache"),
    "lambdas": (with_each(lambda: lambda: 0), "cannot be stored"),
    "unloadable": (with_each(Unloadable), "cannot be stored"),
    "locks": (with_each(threading.Lock), "type lock"),
    "hidden locks": (with_each(HidesItsLock), "type lock"),
    "finalizers": (with_each(Closes), "type Closes"),
    "a file, late": (with_last(io.StringIO), "type StringIO"),
    "a dataset, late": (with_last(lambda: Records([])), "type Records"),
    "a table, late": (with_last(lambda: records(20_000)), "is a table"),
    "a shared tensor, late": (with_last(lambda: torch.ones(1).share_memory_()), "shared tensor"),
    "parameters": (with_each(lambda: torch.ones(1, requires_grad=True)), "gradient"),
    "one vocabulary": (with_each(lambda v=dict(enumerate(records(900))): v), "one object"),  # noqa: B008
    "one settings object": (with_each(lambda s=Settings(): s), "one object"),  # noqa: B008
    "one long text": (with_each(lambda text="x" * 50_000: text), "far larger"),
    "overlapping views": (windows, "far larger"),
    "large items": (lambda: [np.empty(2 * MIB, np.uint8) for _ in range(64)], "so large"),
    "float keys": (lambda: {n / 2: each for n, each in enumerate(records())}, "its keys"),
    "factory": (lambda: collections.defaultdict(lambda: 0, enumerate(records())), "function"),
    "ordered": (lambda: collections.OrderedDict(enumerate(records())), "type is OrderedDict"),
    "objects": (lambda: np.array(records(), object), "type is ndarray"),
}


@pytest.mark.parametrize("case", LEFT)
def test_what_sharing_would_harm_is_left_with_its_reason(case, logged):
    make, reason = LEFT[case]
    dataset = SimpleNamespace(left=(left := make()), after=records(), small=records(100))
    share(dataset)
    assert dataset.left is left and type(dataset.small) is list
    assert is_shared(dataset.after) and dataset.after == records()
    [line] = [each for each in logged if each.startswith("share left dataset.left (")]
    assert reason in line and "iB" in line


def test_frame_with_object_columns_is_named_with_the_cure(logged):
    frame = pytest.importorskip("pandas").DataFrame(records(), dtype=object)
    share(SimpleNamespace(frame=frame))
    assert any("left dataset.frame" in line and "to_dict('records')" in line for line in logged)


def test_pairs_that_refer_to_an_index_are_left_and_the_index_is_shared():
    coco = SimpleNamespace(anns=dict(enumerate(records())))
    dataset = share(Records(pairs := [(coco, n) for n in range(100_000)]))
    assert dataset.items is pairs and is_shared(coco.anns) and coco.anns[7] == records(8)[7]


def test_items_that_refer_to_a_part_of_the_dataset_see_its_later_changes():
    options = {"epoch": 0}
    dataset = Records([record | {"options": options} for record in records()])
    dataset.options = options
    share(dataset).options["epoch"] = 1
    assert dataset[5]["options"] == {"epoch": 1}


def test_tables_in_a_container_are_shared_each_by_itself():
    dataset = share(Records({name: records(600) for name in range(64)}))
    assert type(dataset.items) is dict and all(map(is_shared, dataset.items.values()))


def test_container_that_cannot_be_replaced_everywhere_is_left():
    dataset = Records()
    dataset.look_up = functools.partial(list.__getitem__, dataset.items)
    assert share(dataset).look_up(3) is dataset.items[3]


@pytest.mark.parametrize(
    "skip", [["coco.anns"], "coco.anns", [" anns "], ["coco"], ["dataset.dataset.coco.anns"]]
)
def test_skip_names_a_part_by_the_end_of_its_path(skip):
    inner = Records()
    inner.coco = SimpleNamespace(anns=records())
    inner.alias = inner.coco.anns
    share(Subset(inner, [0]), skip=skip)
    assert type(inner.alias) is list and inner.alias is inner.coco.anns and is_shared(inner.items)


def test_unknown_name_in_skip_is_refused_with_the_known_ones():
    dataset = Records()
    with pytest.raises(ValueError, match=r"'itemz'.*dataset\.items"):
        share(dataset, skip=["itemz"])
    with pytest.raises(TypeError, match="takes names"):
        share(dataset, skip=[dataset.items])
    assert type(dataset.items) is list


def test_log_says_whether_the_program_still_holds_an_original(logged):
    dataset = SimpleNamespace(held=(held := records()), free=records())
    share(dataset)
    assert [("held" in line, "still holds" in line) for line in logged[:2]] == [
        (True, True),
        (False, False),
    ]
    assert "3,000 items" in logged[0] and held == dataset.held


CHANGES = {
    "rows": "x[0] = 1; del x[0]; x.append(1); x.extend([]); x.pop(); x.sort(); x.reverse(); x *= 2"
    "; x += [1]; x.clear(); x.insert(0, 1); x.remove(1); random.shuffle(x); np.random.shuffle(x)",
    "by['id']": "x[0] = 1; del x[0]; x.pop(0); x.popitem(); x.update({}); x |= {}; x.clear()"
    "; x.setdefault(-1, 0)",
}


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("name", CHANGES)
def test_changing_a_container_raises_and_the_way_out_works(name):
    def make():
        return SimpleNamespace(rows=records(), by={"id": dict(enumerate(records()))})

    dataset = share(make())
    for statement in CHANGES[name].split("; "):
        with pytest.raises(TypeError, match=r"shmpool\.share has made") as caught:
            exec(statement, {"x": eval(f"dataset.{name}"), "random": random, "np": np})
    assert dataset == make()
    call = str(caught.value).partition("call ")[2].partition(", and")[0]
    dataset = eval(call, {"shmpool": shmpool, "dataset": make()})
    assert not is_shared(eval(f"dataset.{name}"))


class Changes(Records):
    def __getitem__(self, index):
        (item := self.items[index])["box"][0] += 1
        return item


def changing_collate(batch):
    for item in batch:
        item["seen"] = True
    return len(batch)


def change_in_a_loop(dataset):
    assert len(list(dataset.items)) == COUNT  # the first reads are used up
    for item in dataset.items:
        item["id"] = -1
    return dataset[0]


def change_a_default(dataset):
    index = share(collections.defaultdict(list, enumerate(records())))
    index[-1].append(1)
    return index[0]


def read_in_workers(dataset, collate_fn=len):
    batches = loader(dataset, 100, collate_fn=collate_fn, multiprocessing_context="fork")
    return [*batches, *batches]


@pytest.mark.parametrize(
    ("kind", "use", "warnings"),
    [
        (Records, read_in_workers, 0),
        (Changes, read_in_workers, 1),
        (Records, functools.partial(read_in_workers, collate_fn=changing_collate), 1),
        (Records, change_in_a_loop, 1),
        (Records, change_a_default, 1),
        (Changes, lambda dataset: dataset[0], 1),  # found as the process ends
    ],
)
def test_changing_an_item_is_warned_of_once_in_a_job(kind, use, warnings):
    def job():
        log.logger.addHandler(log.logging.StreamHandler(sys.stderr))
        kept.append(dataset := share(kind()))
        use(dataset)

    kept = []
    assert in_fork(job).count("the program changed an item") == warnings


def test_reading_paths_tensors_and_sets_is_no_change():
    items = [(Path(f"/{n}"), torch.ones(3), {f"a{n}", "b"}, np.ones(2)) for n in range(COUNT)]
    with Warnings() as seen:
        for path, tensor, names, array in share(items):
            assert str(path) and hash(path) and tensor.numpy().sum() + array.sum() + len(names) == 7
    assert seen.messages == []


def test_copy_that_does_not_fit_raises_and_changes_nothing(machine):
    dataset = SimpleNamespace(first=(first := records()), second=(second := records(40_000)))
    machine.host(GIB, 24 * MIB)
    before = shared_bytes()
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="share about") as caught:
        share(dataset)
    assert dataset.first is first and dataset.second is second
    assert shared_bytes() <= before and caught.tb


def test_memory_of_the_originals_goes_back_and_a_worker_copies_nothing():
    def private():
        return psutil.Process().memory_full_info().uss

    def read():
        before = private()
        assert sum(len(each["text"]) for each in dataset.items) == 400 * 100_000
        print(private() - before)

    def job():
        nonlocal dataset
        before = psutil.Process().memory_info()
        dataset = Records(records(100_000))
        built = psutil.Process().memory_info().rss - before.rss
        share(dataset)
        after = psutil.Process().memory_info()
        assert after.rss - after.shared - (before.rss - before.shared) < built / 4
        assert int(in_fork(read)) < built / 10

    dataset = None
    in_fork(job)


class Inodes(Records):
    def __getitem__(self, index):
        shared = is_shared(self.items) and os.fstat(self.items._store.file.fd).st_ino
        return self.items[index], shared, self.items if index == 0 else None


@pytest.mark.parametrize(
    ("method", "pooled"),
    [
        ("fork", True),
        ("forkserver", False),
        ("forkserver", True),
        pytest.param("spawn", False, marks=pytest.mark.long),
        pytest.param("spawn", True, marks=pytest.mark.long),
    ],
)
def test_workers_read_the_same_file_and_send_ordinary_containers(method, pooled):
    if pooled:
        shmpool.enable()
    dataset = share(Inodes())
    batches = loader(dataset, 500, collate_fn=unchanged, multiprocessing_context=method)
    items, inodes, sent = zip(*(each for batch in batches for each in batch), strict=True)
    assert list(items) == records() and set(inodes) == {dataset[1][1]}
    assert type(sent[0]) is list and sent[0] == records()


def test_threads_read_at_once():
    def read():
        results.append(list(dataset.items) == records())

    dataset, results = share(Records()), []
    threads = [threading.Thread(target=read) for _ in range(4)]
    with Warnings() as seen:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert results == [True] * 4 and seen.messages == []


def epoch(batches):
    return [item for batch in batches for item in batch]


@pytest.mark.parametrize(
    ("variables", "workers", "shared"),
    [
        ({"SHMPOOL_SHARE": " Yes "}, 1, True),
        ({"SHMPOOL_SHARE": "1"}, 0, False),
        ({}, 1, False),
        ({"SHMPOOL_SHARE": "1", "_SHMPOOL_COMPARE_SIDE": "stock"}, 1, False),
        ({"SHMPOOL_SHARE": "1", "_SHMPOOL_COMPARE_SIDE": "shmpool"}, 1, True),
    ],
)
def test_variable_shares_a_dataset_before_its_workers_start(
    variables, workers, shared, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    shmpool.enable()
    options = {"num_workers": workers, "timeout": 60 * workers, "collate_fn": unchanged}
    items, inodes, _ = zip(*epoch(loader(Inodes(), 500, **options)), strict=True)
    assert list(items) == records() and set(map(bool, inodes)) == {shared}


def kind_of_dataset(batch):
    return [(is_shared(torch.utils.data.get_worker_info().dataset), each) for each in batch]


def test_variable_follows_a_bare_list_that_the_program_changes_between_epochs(monkeypatch):
    monkeypatch.setenv("SHMPOOL_SHARE", "1")
    shmpool.enable()
    batches = loader(items := records(), 500, collate_fn=kind_of_dataset)
    for change in (int, items.reverse, lambda: items.append({"id": -1})):
        change()
        assert epoch(batches) == [(True, each) for each in items] and batches.dataset is items


def test_variable_raises_from_the_loader_if_the_copy_does_not_fit(monkeypatch, machine):
    monkeypatch.setenv("SHMPOOL_SHARE", "1")
    shmpool.enable()
    machine.host(GIB, 4 * MIB)
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="share about"):
        iter(loader(dataset := Records()))
    assert type(dataset.items) is list
