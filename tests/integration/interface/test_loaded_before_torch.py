"""A pickle may name any module of the package before the process has imported torch."""

import pickle

import pytest
import torch

import shmpool
from support import python

IS_WHOLE = """
import torch
from shmpool._base import patching
assert torch.multiprocessing.get_sharing_strategy() == "shmpool" and patching.applied["loader"]
"""


@pytest.mark.parametrize(
    "module",
    [
        "_loader.worker",
        "_share.stand_ins",
        "_shared_list.items",
        "_startup.arguments",
        "_tensors.reducers",
        "_watching.worker",
    ],
)
def test_pool_is_on_whichever_module_comes_first(module):
    _, err = python("-c", f"import shmpool.{module}{IS_WHOLE}", env={"SHMPOOL": "1"})
    assert not err


@pytest.mark.parametrize("make", [shmpool.SharedList, lambda x: shmpool.SharedDict(enumerate(x))])
def test_pool_is_on_after_a_saved_container_was_loaded_first(make, tmp_path):
    (path := tmp_path / "saved").write_bytes(pickle.dumps(make([torch.arange(3)])))
    code = f"import pickle; print(pickle.load(open({str(path)!r}, 'rb'))[0]){IS_WHOLE}"
    assert python("-c", code, env={"SHMPOOL": "1"}) == ("tensor([0, 1, 2])\n", "")
