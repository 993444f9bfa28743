"""CPython's own tests of multiprocessing and of process executors pass with the pool on."""

import importlib.util
import re

import pytest

from support import python

pytestmark = pytest.mark.timeout(1500)

RUN = """
import multiprocessing.connection, runpy, shmpool, torch
assert hasattr(multiprocessing.connection.Pipe, "__wrapped__")
runpy.run_module("test", run_name="__main__", alter_sys=True)
"""
SUITES = {
    "fork": ["test_multiprocessing_fork"],
    "spawn": ["test_multiprocessing_spawn"],
    "forkserver": ["test_multiprocessing_forkserver"],
    "executors": ["test_concurrent_futures", "--match", "*ProcessPool*"],
}


@pytest.mark.parametrize("suite", SUITES)
def test_suite_passes(suite):
    if importlib.util.find_spec("test._test_multiprocessing") is None:
        pytest.skip("this Python was installed without its tests")
    out, _ = python("-c", RUN, *SUITES[suite], env={"SHMPOOL": "1"}, timeout=1400)
    assert int(re.search(r"Total tests: run=(\d+)", out)[1]) > 100
    print(out[-300:])
