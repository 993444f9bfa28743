"""The Python half of the hold rule: each part is broken in a copy, and a test must notice."""

import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

import shmpool
from shmpool import _core
from support import ROOT, TESTS, python

pytestmark = pytest.mark.timeout(600)


class Mutant(NamedTuple):
    file: str
    rule: str
    broken: str
    test: str


MUTANTS = {
    "a storage that is made to move out keeps no block": Mutant(
        "_storage.py",
        "runtime.left_behind[reductions.StorageWeakRef(self)] = block",
        "del block",
        "test_holds.py::test_batch_survives_reuse_when_kept_through[numpy after a move]",
    ),
    "share_memory_ moves a pool's storage": Mutant(
        "_storage.py",
        "            return self\n        if MOVES_IN_PLACE and is_selected()",
        "            pass\n        if False and is_selected()",
        "test_holds.py::test_share_memory_leaves_a_batch_where_it_is",
    ),
    "an array in the pool is shared with a fork": Mutant(
        "_transport/batches.py",
        "    block.make_private()\n",
        "",
        "test_arrays.py::test_later_workers_write_does_not_reach_the_trainers_array[1001]",
    ),
    "the reading end of a pipe does not hold its channel": Mutant(
        "_queues/pipes.py",
        "return Ends(block, Channel(",
        "return Ends(None, Channel(",
        "test_holds.py::test_unread_message_survives_its_sender_and_reuse",
    ),
    "a message on a pipe belongs to its sender": Mutant(
        "_transport/sharing.py",
        "else channel and channel.owner)",
        "else None)",
        "test_holds.py::test_unread_message_survives_its_sender_and_reuse",
    ),
    "a loader's batches belong to their worker": Mutant(
        "_loader/outbox.py",
        "codec.seal(packer, self._route.channel)",
        "codec.seal(packer, None)",
        "test_holds.py::test_unread_batch_survives_its_worker_and_reuse",
    ),
}


# An editable install finds the package by an import hook, which would win over the copy.
PYTEST_ON_A_COPY = """
import runpy, sys
sys.meta_path[:] = [hook for hook in sys.meta_path if "shmpool" not in type(hook).__module__]
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module("pytest", run_name="__main__")
"""


def run_test(copy, test, status):
    return python("-c", PYTEST_ON_A_COPY, copy, f"{TESTS}/integration/{test}", status=status)[0]


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(ROOT / "python", tmp_path, dirs_exist_ok=True)
    shutil.copy(_core.__file__, tmp_path / shmpool.__name__ / Path(_core.__file__).name)
    return tmp_path


@pytest.mark.parametrize("test", sorted({mutant.test for mutant in MUTANTS.values()}))
def test_control_passes_with_no_rule_broken(copy, test):
    assert "1 passed" in run_test(copy, test, status=0)


@pytest.mark.parametrize("name", MUTANTS)
def test_broken_rule_is_caught(copy, name):
    mutant = MUTANTS[name]
    source = copy / "shmpool" / mutant.file
    assert source.read_text().count(mutant.rule) == 1
    source.write_text(source.read_text().replace(mutant.rule, mutant.broken))
    assert "1 failed" in run_test(copy, mutant.test, status=1)
