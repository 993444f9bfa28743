"""Builds a copy of the package with one rule broken, and runs tests on that copy."""

import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import shmpool
from shmpool._base import _core
from support import ROOT, TESTS, python, run

ENV = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


class Mutant(NamedTuple):
    file: str
    rule: str
    broken: str
    test: str


# An editable install finds the package by an import hook, which would win over the copy.
PYTEST_ON_A_COPY = """
import runpy, sys
sys.meta_path[:] = [hook for hook in sys.meta_path if "shmpool" not in type(hook).__module__]
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module("pytest", run_name="__main__")
"""


def run_tests(copy, *tests, status, env=None):
    paths = [f"{TESTS}/integration/{test}" for test in tests]
    return python("-c", PYTEST_ON_A_COPY, copy, *paths, status=status, env=env, timeout=550)[0]


class Extension:
    """A copy of the C++, built without optimisation so that a mutant is quick to compile."""

    def __init__(self, tree, flags=""):
        import pybind11  # which the check of the tables does without

        self.tree = tree
        shutil.copytree(ROOT / "csrc", tree / "csrc")
        shutil.copy(ROOT / "CMakeLists.txt", tree)
        options = f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_CXX_FLAGS={flags}"
        found = f"-Dpybind11_DIR={pybind11.get_cmake_dir()}", "-DCMAKE_BUILD_TYPE=Debug"
        run("cmake", "-S", tree, "-B", tree, "-DCMAKE_CXX_FLAGS_DEBUG=", *options, *found, env=ENV)

    def install_in(self, copy):
        run("cmake", "--build", self.tree, "--parallel", 2, env=ENV, timeout=550)
        shutil.copy(self.tree / Path(_core.__file__).name, copy / shmpool.__name__ / "_base")
