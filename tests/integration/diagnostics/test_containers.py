"""The warnings about memory name a dataset's largest containers, and run none of its code."""

import collections
import types

import pytest
from torch.utils.data import ConcatDataset, Subset

from forked import Warnings
from machines import GIB
from shmpool import SharedList
from shmpool._diagnostics.memory import containers, copies


class Slotted:
    __slots__ = ("paths", "unset")

    def __len__(self):
        return 1


def test_largest_containers_are_named_with_the_cure_that_fits():
    coco = types.SimpleNamespace(anns=dict.fromkeys(range(100_000)), cats={1: "cat"})
    coco.by_image = collections.defaultdict(list, dict.fromkeys(range(20_000)))
    part = Slotted()
    part.paths = ["a"] * 50_000
    dataset = Subset(ConcatDataset([part]), range(1))
    dataset.coco, dataset.again, dataset.smaller = coco, dataset, (0,) * 10_000
    assert containers.describe(dataset) == (
        "The dataset's largest containers:"
        " `dataset.coco.anns`, a dict of 100,000 items: use `shmpool.SharedDict`;"
        " `dataset.dataset.datasets[0].paths`, a list of 50,000 items: use `shmpool.SharedList`;"
        " `dataset.coco.by_image`, a dict of 20,000 items: use `shmpool.SharedDict`."
    )
    assert containers.describe(types.SimpleNamespace(cured=SharedList(range(20_000)))) == ""


def test_looking_runs_none_of_the_programs_code():
    calls = []

    def note(*_):
        calls.append(1)
        return 0

    hooks = ["__len__", "__iter__", "__getattribute__", "__repr__", "__hash__", "__eq__", "items"]
    meta = type("Meta", (type,), dict.fromkeys(["__getattribute__", "__eq__", "__hash__"], note))
    members = dict.fromkeys(hooks, note) | {"__class__": property(note), "lazy": property(note)}
    nosy_list, nosy_dict = meta("List", (list,), members), meta("Dict", (dict,), members)
    hidden = meta("Hidden", (), members | {"__dict__": property(note)})()
    dataset = meta("Dataset", (), members)()
    dataset.parts = nosy_dict({"train": nosy_list(range(30_000)), hidden: hidden})
    calls.clear()
    assert "`dataset.parts['train']`, a list of 30,000 items" in containers.describe(dataset)
    assert calls == []


@pytest.mark.usefixtures("no_pool_yet")
@pytest.mark.parametrize(("left", "warnings"), [(40 * GIB, 0), (2 * GIB, 1)])
def test_copies_in_spawned_workers_are_warned_of_if_they_take_much_of_the_room(
    machine, left, warnings
):
    machine.host(64 * GIB, left)
    dataset = types.SimpleNamespace(paths=["a"] * 50_000)
    with Warnings() as seen:
        for _ in range(2):
            copies.warn_if_large(dataset, [GIB] * 4)
    assert len(seen.containing("4 GiB")) == len(seen.containing("`dataset.paths`")) == warnings
