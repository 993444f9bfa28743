"""The table of patches is the one source of the start-up check and of the list in the docs."""

import ast
import concurrent.futures
import multiprocessing
import re

import pytest

from shmpool import _activate
from shmpool._base import patching, private_names
from support import ROOT, python

# The probe of `shmpool compare` runs without the package, and so without its patches.
SOURCES = list((ROOT / "python/shmpool").rglob("*.py"))
DOCS = ROOT / "docs/internals/patches.md"


@pytest.fixture(autouse=True)
def all_groups_fit():
    assert [_activate.misfit(group) for group in _activate.GROUPS] == [None] * len(_activate.GROUPS)


def test_docs_list_every_patch():
    rows = [
        f"| {group} | `{name.replace(':', '.')}` | {why} |"
        for group in _activate.GROUPS
        for name, function, *_ in sorted(patching.patches[group])
        for why in [" ".join(function.__doc__.partition("\n\n")[0].split())]
    ]
    listed = [line for line in DOCS.read_text().splitlines() if " | `" in line]
    assert listed == rows, f"put these rows in {DOCS}:\n" + "\n".join(rows)


def private_names_used():
    """Underscored attributes that the package reads but does not itself define."""
    used, defined = set(), {"_asdict", "_replace", "_core", "_shmpool_fits"}
    for source in SOURCES:
        defined.update((source.stem, source.parent.name))
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Attribute):
                is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
                # The queues' patches have a stock queue as their self.
                (defined if is_own and source.name != "queues.py" else used).add(node.attr)
            elif isinstance(node, ast.ClassDef):
                defined.update(each.name for each in node.body if isinstance(each, ast.FunctionDef))
                defined.update(each.target.id for each in node.body if type(each) is ast.AnnAssign)
    for source in (ROOT / "csrc/interpreter").glob("torch.h"):
        used.update(re.findall(r'"(_\w+)"', source.read_text()))
    return {name for name in used - defined if re.match("_[^_]", name)}


def test_check_covers_every_private_name_that_the_code_uses():
    names = [name for group in _activate.GROUPS for name in patching.needed_names[group]]
    checked = {part for name in names for part in re.split("[:.#]", name)}
    assert private_names_used() - checked == {"_swap_data_ptr_"}  # which old releases do without


BREAKAGES = {
    "del torch._utils._rebuild_tensor_v3": {"tensors"},
    "del torch.utils.data._utils.pin_memory._pin_memory_loop": {"loader", "launch"},
    "torch.utils.data._utils.collate.collate_tensor_fn = lambda batch: batch._is_new": {"tensors"},
    "torch.utils.data.dataloader._MultiProcessingDataLoaderIter._try_get_data ="
    " lambda self: self._data_queue._is_new": {"loader", "launch"},
    "del torch.multiprocessing.pool.clean_worker": {"torch's Pool"},
    "del multiprocessing.pool.Pool._get_sentinels": {"pool thread"},
    "multiprocessing.queues.SimpleQueue.put = lambda self: self._is_new": {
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
        applied = shmpool._base.patching.applied
        print(sorted(name for name in shmpool._activate.GROUPS if not applied.get(name)))
    """
    out, err = python("-c", code)
    unapplied = set(_activate.GROUPS) if "tensors" in BREAKAGES[breakage] else BREAKAGES[breakage]
    assert out == f"{sorted(unapplied)}\n"
    [warning] = err.splitlines()
    assert re.search(r"\w+$", breakage)[0] in warning


def test_name_that_exists_only_on_instances_is_looked_for_in_the_code():
    assert private_names.exists("multiprocessing.queues:Queue#_wlock")
    assert not private_names.exists("multiprocessing.queues:Queue#_no_such_lock")


@pytest.mark.usefixtures("pool")
def test_applying_the_table_twice_does_nothing():
    before = multiprocessing.Process.start, multiprocessing.connection.Pipe
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(patching.apply, ["start", "queues"] * 4))
    assert (multiprocessing.Process.start, multiprocessing.connection.Pipe) == before
    assert not hasattr(multiprocessing.connection.Pipe.__wrapped__, "__wrapped__")
