"""Saving a SharedList or a SharedDict, and loading what earlier releases saved.

Each file in saved/ was written with ``torch.save`` by the commit in its name, and must never be
written anew.
"""

import os
import pickle
import tracemalloc
from pathlib import Path

import pytest
import torch

from shmpool import SharedDict, SharedList

SAVED = Path(__file__).parent / "saved"


def check(items):
    *values, view, matrix = items
    assert values == [{"id": 1}, "two", None]
    assert (view.dtype, view.tolist()) == (torch.int16, [2, 3, 4])
    assert (matrix.dtype, matrix.tolist()) == (torch.bfloat16, [[1, 1]])


@pytest.mark.parametrize("commit", ["67cb0a7", "23739f0"])
def test_list_of_an_earlier_release_loads(commit):
    loaded = torch.load(SAVED / f"list-{commit}.pt", weights_only=False)
    assert type(loaded) is SharedList
    check(loaded)


def test_dict_of_an_earlier_release_loads():
    loaded = torch.load(SAVED / "dict-23739f0.pt", weights_only=False)
    assert type(loaded) is SharedDict and list(loaded) == [7, "b", (1, "x"), b"y", 2**70]
    check(loaded[key] for key in loaded)
    assert loaded["missing"] == []


@pytest.mark.parametrize("make", [SharedList, lambda items: SharedDict(enumerate(items))])
def test_saving_takes_at_most_four_times_its_size(make, tmp_path):
    shared = make(os.urandom(200) for _ in range(50_000))
    tracemalloc.start()
    try:
        torch.save(shared, tmp_path / "saved.pt")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * os.fstat(shared._file.fd).st_size
    assert torch.load(tmp_path / "saved.pt", weights_only=False) == shared


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_saves_them(protocol):
    for shared in (SharedList(), SharedList([b"\xff" * 5000, 1]), SharedDict(), SharedDict({1: 2})):
        assert pickle.loads(pickle.dumps(shared, protocol)) == shared
