"""Making sure that the fork server has imported torch, so that its workers need not."""

import gc
import importlib
import json
import os
import re
import sys
import threading
from multiprocessing import forkserver
from pathlib import Path
from typing import Any

import torch

from .._runtime import runtime
from . import generators

_PRELOAD = "_shmpool_boot.preload"
_VARIABLE = "_SHMPOOL_PRELOAD"  # which that module reads
# What a worker would import as it starts. The server imports those that the trainer has.
_MODULES = re.compile(
    r"shmpool\._patches\.\w+|multiprocessing\.(popen_\w+|synchronize)"
    r"|torch\.multiprocessing\.pool|torchdata\.stateful_dataloader|torchvision"
)


class _Suitable(set[int]):
    """The pids of the servers that need nothing more."""

    def __init__(self) -> None:
        self.lock = threading.RLock()


def ensure_running() -> None:
    """It returns at once, so the server does its imports while the trainer pickles the dataset."""
    server: Any = forkserver._forkserver
    suitable = runtime.part(_Suitable)
    with suitable.lock:
        pid = server._forkserver_pid
        if pid is not None and _is_running(pid):
            if pid in suitable or _may_have_torch(pid):
                suitable.add(pid)
                return
            # It cannot be told to import more. It goes on serving the children that it has.
            server._forkserver_pid = None
        modules = list(filter(_MODULES.fullmatch, list(sys.modules)))
        os.environ[_VARIABLE] = json.dumps([list(map(str, sys.path)), modules])
        users = server._preload_modules
        server._preload_modules = [*users, _PRELOAD]
        try:
            server.ensure_running()
        finally:
            server._preload_modules = users
            del os.environ[_VARIABLE]
        suitable.add(server._forkserver_pid)


def prepare(modules: list[str], had_torch: bool) -> None:
    """In the server. What the program's own preloading has imported keeps its random state."""
    if not had_torch:
        generator = torch.default_generator  # not torch.seed, which would seed CUDA's as well
        generators.Unseeded(lambda: generator.get_state().numpy().tobytes(), generator.seed)
    generators.import_numpy_random()
    for name in ("pkgutil", "runpy", *modules):
        importlib.import_module(name)
    gc.freeze()


def _is_running(pid: int) -> bool:
    try:
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:  # it is a parent's, and Python will say so
        return False


def _may_have_torch(pid: int) -> bool:
    try:
        return b"libtorch_python" in Path(f"/proc/{pid}/maps").read_bytes()
    except (FileNotFoundError, PermissionError, ProcessLookupError):
        return True
