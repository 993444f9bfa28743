import collections
import copy
import enum
import io
import json
import os
import pickle
import random
import re
import sys
from decimal import Decimal
from fractions import Fraction
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import shmpool
from machines import GIB
from ranks import inode, run_ranks
from shmpool import SharedDict
from support import MIB, loader, unchanged

Point = collections.namedtuple("Point", "x y")
Level = enum.IntEnum("Level", {"HIGH": 7})
KEYS = [
    *(3, 0, -1, -2, 2**63, -(2**63), 2**200, np.uint8(9), Level.HIGH, True),
    *(
        "",
        "3",
        "a",
        "é",
        "ā",
        "\x01\x01",
        "\U0001f600",
        "\ud800",
        "x" * 300,
        np.str_("n"),
        hex(2**63),
    ),
    *(b"", b"a", (), ((),), (3,), ("a", "b"), ("ab",), ((1, 2), 3), (1, (2, 3)), Point(4, b"y")),
]


class Caseless(str):
    def __hash__(self):
        return hash(self.lower())

    def __eq__(self, other):
        return self.lower() == other.lower()


class Three:
    """A dict takes it for 3, though it is not registered as a number."""

    def __index__(self):
        return 3

    def __hash__(self):
        return 3

    def __eq__(self, other):
        return other == 3


class Labelled(SharedDict):
    pass


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (KeyError, TypeError) as error:
        return type(error)


def test_keys_are_found_as_a_dict_finds_them():
    plain = {key: [place] for place, key in enumerate(KEYS)}
    shared = SharedDict(plain)
    others = [
        *(1, False, 3.0, 3.5, -0.0, 3 + 0j, 3 + 1j, Fraction(3), Decimal(3), 2.0**63, 9, 7, 4),
        *(np.int64(3), np.uint64(2**63), np.float32(3), np.True_, np.bytes_(b"a"), np.str_("a")),
        *(float("nan"), float("inf"), None, frozenset(), memoryview(b"a"), "n", "A", Caseless("B")),
        *((4.0, b"y"), (np.int8(3),), (3, None), ([],), [3], {}, bytearray(b"a"), np.array(3)),
        *(torch.tensor(3), torch.tensor(3.0), torch.arange(2), Three(), (Three(),)),
    ]
    for key in KEYS + others:
        for method in ("__getitem__", "__contains__", "get"):
            assert outcome(getattr(shared, method), key) == outcome(getattr(plain, method), key), (
                key
            )


@pytest.mark.parametrize("count", [0, 1, 2, 3, 5000])
def test_pairs_keep_their_order_and_the_last_value_of_a_repeated_key(count):
    chance = random.Random(count)
    pairs = [(chance.choice([*KEYS, 1, chance.randrange(count)] * 2), n) for n in range(count)]
    pairs += [(key, -key) for key in chance.sample(range(count), count)]
    plain, shared = dict(pairs), SharedDict(iter(pairs))
    assert isinstance(shared, collections.abc.Mapping) and len(shared) == len(plain)
    assert list(shared.items()) == list(plain.items()) and shared == plain
    assert list(map(type, shared)) == list(map(type, plain))
    assert list(reversed(shared)) == list(reversed(plain))
    assert list(shared.values()) == list(plain.values()) and count + 10 not in shared


def test_key_that_is_an_integer_only_by_its_index_is_stored():
    assert SharedDict([(Three(), "found")])[3] == "found"


def test_nothing_can_change_it():
    shared = SharedDict({1: [2]})
    shared[1].append(3)
    with pytest.raises(TypeError):
        shared[1] = 2
    assert shared == {1: [2]} and re.fullmatch("<SharedDict of 1 item, in .*>", repr(shared))


def test_missing_keys_give_the_default_and_are_not_added():
    shared = SharedDict(collections.defaultdict(lambda: ["none"], {1: [2]}))
    for each in (shared, SharedDict(shared), copy.deepcopy(shared)):
        each[5].append(1)
        assert (each[5], each[None], each[1]) == (["none"], ["none"], [2])
        assert (5 in each, each.get(5), len(each)) == (False, None, 1)
        assert (5, ["none"]) not in each.items() and (1, [2]) in each.items()
    assert SharedDict(collections.Counter("aab"))["z"] == 0
    with pytest.raises(KeyError):
        SharedDict(collections.defaultdict(None))[5]


@pytest.mark.parametrize("key", [1.0, None, (1, 2.5), frozenset(), Caseless("A"), torch.tensor(1)])
def test_key_of_another_type_is_refused(key):
    with pytest.raises(TypeError, match="must be integers, strings, bytes or tuples"):
        SharedDict({key: 1})


def test_bad_items_are_named():
    with pytest.raises(TypeError, match=r"item 1 is 5\. For a list, use SharedList"):
        SharedDict([(1, 2), 5])
    with pytest.raises(pickle.PicklingError, match="item 0 in a SharedDict"):
        SharedDict({1: lambda: 0})


def test_dict_that_does_not_fit_raises(machine):
    machine.host(GIB, 8 * MIB)
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="grow a SharedDict"):
        SharedDict({1: bytes(16 * MIB)})


def test_keys_take_no_python_objects():
    before = sys.getallocatedblocks()
    shared = SharedDict((f"key {number}", number) for number in range(30_000))
    assert sys.getallocatedblocks() - before < 1000 and shared["key 29999"] == 29_999


def test_copies_have_memory_of_their_own_and_handles_do_not():
    shared = Labelled([*zip(KEYS, map(torch.tensor, range(99)), strict=False), (3, "again")])
    shared.label = "train"
    torch.save(shared, saved := io.BytesIO())
    saved.seek(0)
    handle = ForkingPickler.dumps(shared)
    loaded, passed = torch.load(saved, weights_only=False), pickle.loads(handle)
    for each in (loaded, passed):
        assert (type(each), each.label) == (Labelled, "train")
        assert list(each.items()) == list(shared.items())
    assert inode(passed) == inode(shared) != inode(loaded) and len(handle) < 1000


class Lookups:
    def __init__(self):
        self.shared = SharedDict((key, place) for place, key in enumerate(KEYS))

    def __len__(self):
        return len(KEYS)

    def __getitem__(self, place):
        return self.shared[KEYS[place]], inode(self.shared)


def test_spawned_worker_with_another_hash_seed_finds_every_key_in_the_same_memory(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1")
    dataset = Lookups()
    options = {"num_workers": 1, "collate_fn": unchanged, "multiprocessing_context": "spawn"}
    expected = [(place, inode(dataset.shared)) for place in range(len(KEYS))]
    assert list(loader(dataset, None, **options)) == expected


def test_one_rank_on_each_machine_builds(tmp_path):
    def work(rank):
        shared = SharedDict.once_per_node(lambda: collections.defaultdict(list, {"rank": rank}))
        return shared["rank"], shared["other"], inode(shared)

    first, second, third = run_ranks(tmp_path, "aab", work)
    assert first == second and (first[:2], third[:2]) == ((0, []), (2, []))


def test_share_leaves_pycocotools_working(tmp_path):
    coco_class = pytest.importorskip("pycocotools.coco").COCO
    annotations = [
        {"id": n, "image_id": n % 300, "category_id": 1 + n % 2, "area": n, "iscrowd": 0}
        | {"segmentation": [[n / side for side in range(1, 40)]]}
        for n in range(3000)
    ]
    categories = [{"id": n, "name": str(n), "supercategory": ""} for n in (1, 2, 3)]
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in range(301)]
    path = tmp_path / "annotations.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )

    def answers(coco):
        return [
            *(coco.loadAnns(coco.getAnnIds(image)) for image in range(301)),
            *(coco.loadImgs(sorted(coco.getImgIds(catIds=[kind]))) for kind in (1, 3)),
            *(coco.getAnnIds(), coco.getAnnIds(catIds=[2]), coco.getCatIds(), list(coco.imgs)),
        ]

    coco = shmpool.share(coco_class(path))
    assert isinstance(coco.anns, SharedDict) and isinstance(coco.imgToAnns, SharedDict)
    assert answers(coco) == answers(coco_class(path))
