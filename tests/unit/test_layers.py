"""The layers of the C++. import-linter checks those of the Python."""

import re

from support import ROOT

LAYERS = ["os", "limits", "heap", "views", "ledger", "pool", "worker_memory"]
LAYERS += ["interpreter", "codec", "bindings"]


def test_each_folder_includes_only_itself_and_those_below_it():
    sources = list((ROOT / "csrc").glob("*/*"))
    assert {source.parent.name for source in sources} == set(LAYERS)
    for source in sources:
        allowed = LAYERS[: LAYERS.index(source.parent.name) + 1]
        for path in re.findall(r'^#include "(.*)"', source.read_text(), re.MULTILINE):
            assert path.partition("/")[0] in allowed, f"{source} includes {path}"
