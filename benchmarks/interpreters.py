"""New interpreters that run the measurements. An allocator can be chosen only at start-up."""

import contextlib
import ctypes.util
import gc
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from measure import isolated, prepare

Runner = Callable[[Callable[[], Any]], Any]


def remedies() -> dict[str, dict[str, str]]:
    """The variables of stock torch's usual remedies, without those that are not installed."""
    found = {"THP": {"THP_MEM_ALLOC_ENABLE": "1"}}
    for name, library, package in [
        ("jemalloc", "jemalloc", "libjemalloc2"),
        ("tcmalloc", "tcmalloc_minimal", "libtcmalloc-minimal4"),
    ]:
        if path := ctypes.util.find_library(library):
            found[name] = {"LD_PRELOAD": path}
        else:
            print(f"Leaving out {name}. To measure it, install {package}.", file=sys.stderr)
    return found


@contextlib.contextmanager
def interpreter(variables: dict[str, str]) -> Iterator[Runner]:
    """Yield a function that calls its argument in a new fork of one new interpreter."""
    mine, theirs = multiprocessing.Pipe()
    command = [sys.executable, __file__, str(theirs.fileno())]
    environment = os.environ | {"SHMPOOL": "0"} | variables

    def run(action: Callable[[], Any]) -> Any:
        mine.send(action)
        return mine.recv()

    with subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()]), mine:
        theirs.close()
        run(int)  # waits for the imports, which would disturb another interpreter's timing
        yield run


def serve(connection: Connection) -> None:
    prepare()
    while True:
        try:
            action = connection.recv()
        except EOFError:
            return
        gc.freeze()  # or a full collection of torch's own objects lands in one source's timing
        connection.send(isolated(action))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
