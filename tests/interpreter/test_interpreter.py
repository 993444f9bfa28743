"""CPython's own tests of multiprocessing and of process executors pass with the pool on.

Many builds of Python leave some of them out. Debian has all of them in libpython3.N-testsuite.
"""

import importlib.util
import re

import pytest

from support import START_METHODS, python

pytestmark = pytest.mark.timeout(1500)

RUN = """
import multiprocessing.connection, shmpool, unittest
assert hasattr(multiprocessing.connection.Pipe, "__wrapped__")
unittest.main(None)
"""


def check_suite(source, *arguments, env=None):
    if importlib.util.find_spec(source) is None:
        pytest.skip(f"this Python was installed without {source}")
    _, err = python("-c", RUN, *arguments, env={"SHMPOOL": "1"} | (env or {}), timeout=1400)
    assert int(re.search(r"^Ran (\d+) tests", err, re.MULTILINE)[1]) > 100
    print(err[-100:])


@pytest.mark.parametrize("method", START_METHODS)
def test_multiprocessing(method, tmp_path):
    (tmp_path / "cases.py").write_text(
        "from test._test_multiprocessing import install_tests_in_module_dict\n"
        f"install_tests_in_module_dict(globals(), {method!r})\n"
    )
    check_suite("test._test_multiprocessing", "cases", env={"PYTHONPATH": str(tmp_path)})


def test_process_executors():
    check_suite("test.test_concurrent_futures", "-k", "ProcessPool", "test.test_concurrent_futures")
