"""The table of patches is the one source of the start-up check and of the list in the docs."""

import ast
import multiprocessing
import re

import pytest
import torch

from shmpool import _compat, _patches
from shmpool._runtime import runtime
from support import ROOT

SOURCES = list((ROOT / "python").rglob("*.py"))
DOCS = ROOT / "docs/patches.md"


def test_docs_list_every_patch():
    rows = [f"| `{patch.name.replace(':', '.')}` | {patch.why} |" for patch in _patches.PATCHES]
    listed = [line for line in DOCS.read_text().splitlines() if line.startswith("| `")]
    assert listed == rows, "put these rows in docs/patches.md:\n" + "\n".join(rows)


def private_names_used():
    """Underscored attributes that the package reads but does not itself define."""
    used, defined = set(), {"_asdict", "_replace", "_shmpool_boot", "_core"}
    for source in SOURCES:
        defined.update((source.stem, source.parent.name))
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Attribute):
                is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
                # The queues' patches have a stock queue as their self.
                (defined if is_own and source.name != "queues.py" else used).add(node.attr)
            elif isinstance(node, ast.ClassDef):
                defined.update(each.name for each in node.body if isinstance(each, ast.FunctionDef))
    for source in (ROOT / "csrc/bindings").glob("torch.h"):
        used.update(re.findall(r'"(_\w+)"', source.read_text()))
    return {name for name in used - defined if re.match("_[^_]", name)}


def test_check_covers_every_private_name_that_the_code_uses():
    names = [name for patch in _patches.PATCHES for name in (patch.name, *patch.needs)]
    checked = {part for name in names for part in re.split("[:.#]", name)}
    assert private_names_used() - checked == {"_swap_data_ptr_"}  # which old releases do without


@pytest.mark.parametrize(
    ("owner", "attribute"),
    [(torch._utils, "_rebuild_tensor_v3"), (multiprocessing.connection, "_WaitSelector")],
)
def test_missing_name_is_named(owner, attribute, monkeypatch):
    monkeypatch.setattr(runtime, "originals", {})
    monkeypatch.delattr(owner, attribute)
    with pytest.raises(RuntimeError, match=rf"needs \S+\.{attribute}, which is missing"):
        _patches.check()


def test_name_that_exists_only_on_instances_is_looked_for_in_the_code():
    assert _compat.exists("multiprocessing.queues:Queue#_wlock")
    assert not _compat.exists("multiprocessing.queues:Queue#_no_such_lock")


@pytest.mark.usefixtures("pool")
def test_applying_the_table_twice_does_nothing():
    before = multiprocessing.Process.start, multiprocessing.connection.Pipe
    _patches.apply()
    assert (multiprocessing.Process.start, multiprocessing.connection.Pipe) == before
    assert not hasattr(multiprocessing.connection.Pipe.__wrapped__, "__wrapped__")
