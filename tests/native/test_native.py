"""Builds the C++ tests and runs each in a process of its own."""

import fcntl
import os
import re
import sys
from pathlib import Path

import pytest

from support import ROOT, after, run

HERE = Path(__file__).parent
BUILD = ROOT / "build" / "native"

pytestmark = pytest.mark.timeout(600)


def names(pattern):
    sources = "".join(file.read_text() for file in sorted(HERE.glob(pattern)))
    return re.findall(r"^TEST\((\w+)\)", sources, re.MULTILINE)


@pytest.fixture(scope="module")
def built():
    BUILD.mkdir(parents=True, exist_ok=True)
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run("cmake", "-S", HERE, "-B", BUILD, env=env)
        run("cmake", "--build", BUILD, "--parallel", os.cpu_count(), env=env, timeout=500)
    return BUILD


@pytest.mark.parametrize("name", names("*_test.cpp"))
def test_under_asan_and_ubsan(built, name, tmp_path):
    out, err = run(built / "asan", name, within=after(f"cd {tmp_path}"))
    if out.startswith("skipped: "):
        pytest.skip(out.removeprefix("skipped: "))
    children_ended = 3 if "around_a_private_block" in name else 0  # each says why, in one line
    assert (out, len(err.splitlines())) == ("", children_ended), err
    assert err.count("shmpool could not give a forked process") == children_ended


@pytest.mark.parametrize(
    "name",
    names("thread_test.cpp") + names("arena_test.cpp")[:2] + names("housekeeping_test.cpp")[:2],
)
def test_under_tsan(built, name, tmp_path):
    if "main.cpp" not in run(built / "tsan", status=None)[1]:
        pytest.skip("TSan does not start with this kernel's address layout")
    assert run(built / "tsan", name, within=after(f"cd {tmp_path}")) == ("", "")


def test_short_soak_gives_no_wrong_byte_leak_or_hang(built):
    out, _ = run(built / "soak", 500, 30_000, 1)
    assert int(re.search(r"(\d+) kills", out)[1]) >= 500
