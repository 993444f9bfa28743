"""What `set_forkserver_preload(on_error=)` asks for also holds in the loaders' own fork server."""

import sys

import pytest

from support import python

SCRIPT = """
import multiprocessing, sys
import torch

multiprocessing.set_forkserver_preload(["no_such_module"], on_error=sys.argv[1])
print(len(list(torch.utils.data.DataLoader([0], num_workers=1))))
"""

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="on_error came with Python 3.15")


@pytest.mark.parametrize(("on_error", "out"), [("ignore", "1\n"), ("warn", "1\n"), ("fail", "")])
def test_module_that_cannot_be_preloaded_is_treated_as_the_program_asks(on_error, out):
    command = "-W", "default::ImportWarning", "-c", SCRIPT, on_error
    found, err = python(*command, env={"SHMPOOL": "1"}, status=int(not out))
    assert found == out and ("no_such_module" in err) == (on_error != "ignore")
