"""A second fork server, for loaders alone, which has imported torch so that its workers need not.

The program's own server is never changed, so the program's other children start as on stock.
"""

import contextlib
import contextvars
import gc
import importlib
import json
import os
import re
import sys
import threading
from collections.abc import Iterator
from multiprocessing import forkserver
from pathlib import Path
from typing import Any

import torch

from .._base import log
from .._base.patching import Function, patch, within
from .._base.runtime import runtime
from . import generators, import_order, start_errors

_PRELOAD = "_shmpool_boot.preload"
_VARIABLE = "_SHMPOOL_PRELOAD"  # which that module reads
# What a worker would import as it starts. The server imports those that the trainer has.
_MODULES = re.compile(
    r"shmpool\._(loader|watching|tensors|multiprocessing)\.\w+"
    r"|multiprocessing\.(popen_\w+|synchronize)|torch\.multiprocessing\.pool"
)


class _Servers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._own: Any = forkserver.ForkServer()
        self._lock = threading.RLock()

    def for_workers(self) -> Any:
        """It does not wait, so a new server does its imports while the dataset is being pickled."""
        programs: Any = forkserver._forkserver
        with self._lock:
            if not _is_running(self._own):
                if (reason := _why_no_server(programs)) is not None:
                    if runtime.wants_log() and reason not in runtime.warned:
                        runtime.warned.add(reason)
                        log.info(f"Loaders get no fork server of their own, because {reason}")
                    return programs
                self._start(programs)
            return self._own

    def _start(self, programs: Any) -> None:
        modules = [*import_order.safe_to_preload(), *filter(_MODULES.fullmatch, list(sys.modules))]
        os.environ[_VARIABLE] = json.dumps([list(map(str, sys.path)), modules])
        try:
            on_error = getattr(programs, "_preload_on_error", None)  # from Python 3.15 on
            options = {"on_error": on_error} if on_error else {}
            self._own.set_forkserver_preload([*programs._preload_modules, _PRELOAD], **options)
            self._own.ensure_running()
        finally:
            del os.environ[_VARIABLE]


_servers = _Servers()
# The server that this thread is about to ask for a worker.
_to_ask: contextvars.ContextVar[Any] = contextvars.ContextVar("server", default=None)
os.register_at_fork(after_in_child=_servers.reset)


@contextlib.contextmanager
def starting_a_worker() -> Iterator[None]:
    _to_ask.set(_servers.for_workers())
    try:
        yield
    except (ConnectionResetError, ConnectionRefusedError, EOFError) as error:
        if _to_ask.get() is not None:  # it has not been asked, so this is the pickling's error
            raise
        raise RuntimeError(start_errors.SERVER_ENDED) from error
    finally:
        _to_ask.set(None)


@patch(
    "launch",
    "multiprocessing.forkserver:connect_to_new_process",
    *within("multiprocessing.forkserver:_forkserver.", "_preload_modules _forkserver_pid"),
    *within("multiprocessing.popen_", "forkserver:Popen#_fds spawn_posix:Popen#_fds"),
)
def patch_connect(fds: list[int], *, original: Function) -> Any:
    """Asks the loaders' own fork server for a worker, and the program's for any other child."""
    server = _to_ask.get()
    _to_ask.set(None)
    return original(fds) if server is None else server.connect_to_new_process(fds)


def prepare(modules: list[str], had_torch: bool) -> None:
    """In the server. What the program's own preloading has imported keeps its random state."""
    if not had_torch:
        generator = torch.default_generator  # not torch.seed, which would seed CUDA's as well
        generators.Unseeded(lambda: generator.get_state().numpy().tobytes(), generator.seed)
    generators.import_numpy_random()
    for name in ("pkgutil", "runpy", *modules):
        importlib.import_module(name)
    gc.freeze()


def _why_no_server(programs: Any) -> str | None:
    if names := import_order.obstacles():
        return (
            f"{', '.join(names[:5])} {'were' if names[1:] else 'was'} imported before torch. Unless"
            " the program's server preloads torch, each worker imports it anew. Import torch first."
        )
    if _is_running(programs) and _may_have_torch(programs):
        return "the program's own is running already, and seems to have imported torch."
    return None


def _is_running(server: Any) -> bool:
    if (pid := server._forkserver_pid) is None:
        return False
    try:
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:  # the process that this one was forked from has started it
        return False


def _may_have_torch(server: Any) -> bool:
    try:
        return b"libtorch_python" in Path(f"/proc/{server._forkserver_pid}/maps").read_bytes()
    except (FileNotFoundError, PermissionError, ProcessLookupError):
        return True
