"""The table of patches is the one source of the start-up check and of the list in the docs."""

import ast
import multiprocessing
import re

import pytest

from shmpool import _compat, _patches
from support import ROOT, python

SOURCES = list((ROOT / "python").rglob("*.py"))
DOCS = ROOT / "docs/patches.md"


def all_patches():
    """With those that this release of torch does not need."""
    for name, group in _patches.GROUPS.items():
        yield from ((name, patch) for patch in group.rows())


def test_docs_list_every_patch():
    rows = [
        f"| {group} | `{patch.name.replace(':', '.')}` | {patch.why} |"
        for group, patch in all_patches()
    ]
    listed = [line for line in DOCS.read_text().splitlines() if " | `" in line]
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
    names = [name for _, patch in all_patches() for name in (patch.name, *patch.needs)]
    names += [name for group in _patches.GROUPS.values() for name in group.relies_on]
    checked = {part for name in names for part in re.split("[:.#]", name)}
    assert private_names_used() - checked == {"_swap_data_ptr_"}  # which old releases do without


BREAKAGES = {
    "del torch._utils._rebuild_tensor_v3": {"tensors"},
    "del torch.utils.data._utils.pin_memory._pin_memory_loop": {"loader", "launch"},
    "del torch.multiprocessing.pool.clean_worker": {"torch's Pool"},
    "del multiprocessing.pool.Pool._get_sentinels": {"pool thread"},
    "multiprocessing.queues.JoinableQueue.put = lambda self: self._is_new": {
        "queues",
        "torch's Pool",
    },
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_group_that_does_not_fit_is_named_and_the_others_are_applied(breakage):
    code = f"""if True:
        import multiprocessing.queues, os, torch.multiprocessing.pool, torch.utils.data
        {breakage}
        os.environ["SHMPOOL"] = "1"
        import shmpool
        applied = shmpool._runtime.runtime.patched_groups
        print(sorted(name for name in shmpool._patches.GROUPS if not applied.get(name)))
    """
    out, err = python("-c", code)
    unapplied = set(_patches.GROUPS) if "tensors" in BREAKAGES[breakage] else BREAKAGES[breakage]
    assert out == f"{sorted(unapplied)}\n"
    [warning] = err.splitlines()
    assert re.search(r"\w+$", breakage)[0] in warning


def test_name_that_exists_only_on_instances_is_looked_for_in_the_code():
    assert _compat.exists("multiprocessing.queues:Queue#_wlock")
    assert not _compat.exists("multiprocessing.queues:Queue#_no_such_lock")


@pytest.mark.usefixtures("pool")
def test_applying_the_table_twice_does_nothing():
    before = multiprocessing.Process.start, multiprocessing.connection.Pipe
    _patches.apply(warn=True)
    assert (multiprocessing.Process.start, multiprocessing.connection.Pipe) == before
    assert not hasattr(multiprocessing.connection.Pipe.__wrapped__, "__wrapped__")
