"""Checks the wheels that `make wheels` has put into wheelhouse/."""

import re
import shutil
import sys
import zipfile
from functools import partial

import pytest

from support import ROOT, python, run

WHEELS = {wheel.name.split("-")[2]: wheel for wheel in sorted(ROOT.glob("wheelhouse/*.whl"))}

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("tag", WHEELS)
def test_wheel_needs_only_glibc_2_28_and_loads_in_its_python(tag, tmp_path):
    assert WHEELS[tag].name.endswith("-manylinux_2_28_x86_64.whl")
    shown = " ".join(python("-m", "auditwheel", "show", WHEELS[tag])[0].split())
    assert int(re.search(r'platform tag: "manylinux_2_(\d+)_x86_64"', shown)[1]) <= 28
    with zipfile.ZipFile(WHEELS[tag]) as wheel:
        wheel.extractall(tmp_path)
    [extension] = tmp_path.rglob("*.so*")
    assert str(ROOT).encode() not in extension.read_bytes()
    code = "import _core; print(_core.__name__)"
    interpreter = ROOT / f".envs/wheel-3.{tag.removeprefix('cp3')}/bin/python"
    assert run(interpreter, "-c", code, env={"PYTHONPATH": str(extension.parent)})[0] == "_core\n"


def test_wheel_installs_without_a_compiler_and_runs_the_example(there, tmp_path):
    tag = f"cp3{sys.version_info.minor}"
    assert tag in WHEELS, f"Add 3.{sys.version_info.minor}, this test's Python, to WHEEL_PYTHONS."
    bare = partial(there, PATH=str(tmp_path / "env/bin"), PYTHONPATH="")
    bare("-m", "pip", "install", "--no-index", "--no-deps", WHEELS[tag])
    example = shutil.copy(ROOT / "examples/train_photos.py", tmp_path)
    assert bare("-c", "import shmpool; print(shmpool.__file__)")[0].startswith(str(tmp_path))
    pooled, stock = (bare(example, "--epochs", "1", SHMPOOL=on)[0] for on in "10")
    assert "for 8 batches" in pooled and "batches" not in stock
    assert re.findall(r"loss [\d.]+", pooled) == [re.search(r"loss [\d.]+", stock)[0]]
