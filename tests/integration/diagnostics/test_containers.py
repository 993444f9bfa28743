"""What is said about memory names a dataset's largest containers, and runs none of its code."""

import collections
import types

from torch.utils.data import ConcatDataset, Subset

from shmpool import share
from shmpool._diagnostics.memory import containers
from support import MIB


class Slotted:
    __slots__ = ("paths", "unset")

    def __len__(self):
        return 1


def texts(mib):
    return [f"{n:04000}" for n in range(mib * MIB // 4096)]


def test_largest_containers_are_named_with_their_sizes():
    coco = types.SimpleNamespace(anns=dict(enumerate(texts(20))), cats={1: "cat"})
    coco.by_image = collections.defaultdict(list, enumerate(texts(5)))
    part = Slotted()
    part.paths = texts(10)
    dataset = Subset(ConcatDataset([part]), range(1))
    dataset.coco, dataset.again, dataset.smaller = coco, dataset, tuple(texts(2))
    found = containers.find(dataset)
    assert [(round(size / MIB), path) for size, path in found] == [
        (20, "dataset.coco.anns"),
        (10, "dataset.dataset.datasets[0].paths"),
        (5, "dataset.coco.by_image"),
        (2, "dataset.smaller"),
    ]
    words = containers.describe(found)
    assert "`dataset.coco.anns` (about 20" in words and "shmpool.share(dataset)" in words
    assert containers.find(share(dataset)) == [] == containers.find(texts(10))


def test_looking_runs_none_of_the_programs_code():
    calls = []

    def note(*_):
        calls.append(1)
        return 0

    hooks = ["__len__", "__iter__", "__getattribute__", "__repr__", "__hash__", "__eq__", "items"]
    meta = type("Meta", (type,), dict.fromkeys(["__getattribute__", "__eq__", "__hash__"], note))
    members = dict.fromkeys([*hooks, "__sizeof__"], note)
    members |= {"__class__": property(note), "lazy": property(note)}
    nosy_list, nosy_dict = meta("List", (list,), members), meta("Dict", (dict,), members)
    hidden = meta("Hidden", (), members | {"__dict__": property(note)})()
    dataset = meta("Dataset", (), members)()
    train = nosy_list(nosy_list([text, hidden]) for text in texts(20))
    dataset.parts = nosy_dict({"train": train, hidden: hidden})
    calls.clear()
    assert [path for _, path in containers.find(dataset)] == ["dataset.parts['train']"]
    assert calls == []
