"""The rules that are tested from Python: each is broken in a copy, and a test must notice."""

import shutil

import pytest

import python_mutants
import shmpool
from mutating import Extension, run_tests
from shmpool._base import _core
from support import ROOT, run

pytestmark = pytest.mark.timeout(1200)

MUTANTS = python_mutants.MUTANTS
WITH_LONG = {"PYTEST_ADDOPTS": "-m 'long or not long'"}
RUNTIMES = ("libasan", "libstdc++")  # the second, so that ASan finds how C++ throws


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    return Extension(tmp_path_factory.mktemp("extension"))


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(ROOT / "python", tmp_path / "python")
    shutil.copy(_core.__file__, tmp_path / "python" / shmpool.__name__ / "_base")
    return tmp_path / "python"


def test_controls_pass_with_no_rule_broken(copy, extension):
    tests = sorted({mutant.test for mutant in MUTANTS.values()})
    extension.install_in(copy)
    assert f"{len(tests)} passed" in run_tests(copy, *tests, status=0, env=WITH_LONG)


@pytest.mark.parametrize("name", MUTANTS)
def test_broken_rule_is_caught(copy, name, request):
    mutant = MUTANTS[name]
    extension = request.getfixturevalue("extension") if mutant.file.endswith(".cpp") else None
    source = (extension.tree / "csrc" if extension else copy / "shmpool") / mutant.file
    text = source.read_text()
    assert text.count(mutant.rule) == 1
    source.write_text(text.replace(mutant.rule, mutant.broken))
    if extension:
        try:
            extension.install_in(copy)
        finally:
            source.write_text(text)
    assert "1 failed" in run_tests(copy, mutant.test, status=1, env=WITH_LONG)


def test_bindings_pass_under_asan_and_ubsan(copy, tmp_path):
    flags = "-fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all"
    Extension(tmp_path / "sanitized", flags).install_in(copy)
    runtimes = [run("c++", f"-print-file-name={name}.so")[0].strip() for name in RUNTIMES]
    env = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    files = [
        f"loaders/test_{name}.py" for name in ("settling", "collates", "strided_views", "arrays")
    ]
    assert " passed" in run_tests(copy, *files, status=0, env=env)
