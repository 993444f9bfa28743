"""Puts the distributions that make has built into dist/, and installs each outside the checkout."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from support import HELPERS, ROOT, python, run

DIST = ROOT / "dist"
TOOLS = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def built():
    shutil.rmtree(DIST, ignore_errors=True)
    raw = ROOT / "build/dist"
    python("-m", "auditwheel", "repair", "--wheel-dir", DIST, *raw.glob("*.whl"), env=TOOLS)
    [sdist], [wheel] = raw.glob("*.tar.gz"), DIST.glob("*.whl")
    return {"wheel": wheel, "sdist": shutil.copy(sdist, DIST), "git": f"git+file://{ROOT}"}


def test_wheel_is_manylinux_typed_and_free_of_libtorch(built):
    with zipfile.ZipFile(built["wheel"]) as wheel:
        names = wheel.namelist()
        [extension] = [name for name in names if ".so" in name]
        assert b"libtorch" not in wheel.read(extension)
    assert "manylinux" in built["wheel"].name
    assert {"shmpool/py.typed", "shmpool/_base/_core.pyi"} <= set(names)


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_installed_package_works_and_uninstalls_without_a_trace(built, source, there):
    plain = HELPERS / "programs/plain.py"
    there("-m", "pip", "install", "--no-deps", "--no-cache-dir", built[source])
    assert there(plain, "fork") == ("shmpool True\n", "")
    there("-m", "pip", "uninstall", "--yes", "torch-shmpool")
    assert there(plain, "fork") == ("file_descriptor False\n", "")


@pytest.mark.parametrize("system", ["Darwin", "Windows"])
def test_build_for_another_system_stops_with_one_line(system, tmp_path):
    command = ["cmake", "-S", ROOT, "-B", tmp_path, f"-DCMAKE_SYSTEM_NAME={system}"]
    assert f"shmpool runs only on Linux; on {system}" in run(*command, env=TOOLS, status=1)[1]


def test_build_for_musl_stops_with_one_line(tmp_path):
    # Like musl's, this header does not define __GLIBC__.
    (tmp_path / "features.h").touch()
    command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", f"-DCMAKE_CXX_FLAGS=-I{tmp_path}"]
    errors = run(*command, env=TOOLS, status=1)[1]
    assert "shmpool needs glibc; on musl, as in Alpine, use torch without it." in errors
    assert errors.count("CMake Error") == 1
