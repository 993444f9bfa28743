"""The rules about layers that import-linter cannot check."""

import ast
import re

from support import ROOT

LAYERS = ["os", "limits", "heap", "views", "ledger", "pool", "worker_memory"]
LAYERS += ["sweep", "interpreter", "codec", "bindings"]


def test_each_folder_includes_only_itself_and_those_below_it():
    sources = list((ROOT / "csrc").glob("*/*"))
    assert {source.parent.name for source in sources} == set(LAYERS)
    for source in sources:
        allowed = LAYERS[: LAYERS.index(source.parent.name) + 1]
        for path in re.findall(r'^#include "(.*)"', source.read_text(), re.MULTILINE):
            assert path.partition("/")[0] in allowed, f"{source} includes {path}"


def test_no_module_imports_a_public_name_from_the_package():
    package = ROOT / "python/shmpool"
    modules = {entry.name.partition(".")[0] for entry in package.iterdir()}
    for source in package.rglob("*.py"):
        depth = len(source.relative_to(package).parts)
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.level, node.module) == (depth, None):
                assert {alias.name for alias in node.names} <= modules, source
