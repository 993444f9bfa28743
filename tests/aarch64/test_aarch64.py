"""Cross-compiles for aarch64, and runs the C++ tests under qemu-user.

It needs Debian's g++-aarch64-linux-gnu and qemu-user.
"""

import os
import re
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest

from support import ROOT, TESTS, after, run

BUILD = ROOT / "build" / "aarch64"
EMULATOR = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"
CROSS = (
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
)
SOURCES = "".join(file.read_text() for file in sorted((TESTS / "native").glob("*_test.cpp")))
KILL_INSIDE_A_LOCK = (
    "fork_goes_on_and_keeps_the_holds_while_another_process_is_stopped_in_the_lock",
    "lock_of_a_stopped_process_gives_an_error_and_not_a_hang",
    "pool_is_repaired_after_a_death_inside_either_lock",
)
REMAP_FILE_PAGES = ("process_that_closed_the_pools_descriptor_still_receives",)
NEED_A_FULL_POOL = ("request_of_any_size_that_cannot_fit_is_a_shortage",)

pytestmark = pytest.mark.timeout(900)


def build(source, folder, options, targets):
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run("cmake", "-S", source, "-B", folder, *CROSS, *options, env=env)
    command = "cmake", "--build", folder, "--parallel", os.cpu_count(), "--target", *targets
    run(*command, env=env, timeout=800)
    return folder


@pytest.fixture(scope="module")
def built():
    return build(TESTS / "native", BUILD / "tests", [], ["ubsan"])


def test_extension_compiles_and_links():
    """Against this machine's Python headers, so the result is not one to install."""
    options = (
        "-DCMAKE_BUILD_TYPE=Debug",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DPython_INCLUDE_DIR={sysconfig.get_path('include')}",
    )
    (library,) = build(ROOT, BUILD / "extension", options, ["_core"]).glob("_core*.so")
    assert "AArch64" in run("aarch64-linux-gnu-readelf", "--file-header", library)[0]


@pytest.mark.parametrize("name", re.findall(r"^TEST\((\w+)\)", SOURCES, re.MULTILINE))
def test_under_ubsan(built, name, tmp_path):
    if name in KILL_INSIDE_A_LOCK:
        pytest.skip("qemu-user has no robust futexes, so a dead process's lock stays taken")
    if name in REMAP_FILE_PAGES:
        pytest.skip("qemu-user has no remap_file_pages, and mremap does not copy a mapping there")
    # The emulator keeps a record for each page of addresses, and this limit makes a pool small.
    limit = "unlimited" if name in NEED_A_FULL_POOL else 1 << 20
    within = after(f"cd {tmp_path} && ulimit -f {limit}")
    out, _ = run(*EMULATOR, built / "ubsan", name, within=within, timeout=800)
    if out.startswith("skipped: "):
        pytest.skip(out.removeprefix("skipped: "))
