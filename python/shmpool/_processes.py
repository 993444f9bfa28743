"""What happens as a process starts: it learns the strategy, and gets the pools that it needs."""

import contextlib
import os
from collections.abc import Callable
from multiprocessing import forkserver
from typing import Any

import torch

import _shmpool_boot

from . import _core, _errors
from ._loader import iterators, worker
from ._queues import tasks
from ._runtime import runtime
from ._transport.attachments import Launch
from ._transport.sharing import Destination, toward

_LONGEST_SOCKET_PATH = 107


class _OpenDirectories(dict[str, int]):
    def __missing__(self, directory: str) -> int:
        return self.setdefault(directory, os.open(directory, os.O_PATH))


def starting(stock: Callable[..., Any]) -> Callable[..., Any]:
    def start(process: Any) -> None:
        link, worker_id = iterators.take_over(process) or (None, 0)
        if runtime.choice.on:
            tasks.take_over(process)
            runtime.open_sharing_pool()  # before the child exists, so that the family has one
        launch = Launch()
        # With the process, because a forkserver misses later changes to the environment.
        process._config["shmpool"] = _shmpool_boot.ChildSettings(
            _plain_choice(), launch.admit_to_sharing_pool
        )
        process._config.pop("shmpool_worker", None)  # inherited, if this process is a worker
        if link is not None:  # after the settings, since they are unpickled in this order
            process._config["shmpool_worker"] = worker.EarlyStart(link.route, worker_id)
        watch = link and link.watching_start(worker_id, lambda: getattr(launch.popen, "pid", None))
        try:
            with watch or contextlib.nullcontext():
                toward(stock, process, launch=launch)
        except BrokenPipeError:
            if launch.popen is None:
                raise
            pid, code = _wait_for_failed_start(launch.popen)
            if link is not None:
                raise link.death(worker_id, pid, code) from None
            raise RuntimeError(
                f"shmpool: process {pid} ended with exit code {code} while it was reading its"
                " arguments. It may have said why on stderr, above."
            ) from None
        finally:
            launch.close()
            process._config.pop("shmpool_worker", None)
        if runtime.choice.on:
            _core.start_housekeeping()  # what the child reserves may outlast it

    return start


def closing_childs_end(stock: Callable[..., Any]) -> Callable[..., Any]:
    def spawnv_passfds(path: Any, args: Any, passfds: list[int]) -> Any:
        """Python keeps the pipe's reading end while it writes, so a dead child blocks it."""
        pid = stock(path, args, passfds)
        launch = runtime.part(Destination).launch
        if runtime.choice.on and launch and passfds is getattr(launch.popen, "_fds", None):
            with open(os.devnull) as nothing:  # the number stays taken, since Python closes it
                os.dup2(nothing.fileno(), passfds[-2], inheritable=False)
        return pid

    return spawnv_passfds


def short_address(stock: Callable[..., Any]) -> Callable[..., Any]:
    def arbitrary_address(family: str) -> Any:
        address = stock(family)
        if runtime.choice.on and family == "AF_UNIX":
            directory, name = os.path.split(address)
            if len(os.fsencode(address)) > _LONGEST_SOCKET_PATH:
                return f"/proc/{os.getpid()}/fd/{runtime.part(_OpenDirectories)[directory]}/{name}"
        return address

    return arbitrary_address


def _plain_choice() -> dict[str, Any]:
    """In values that a child can unpickle without importing torch."""
    settings = None
    with _errors.ignoring(ValueError):  # the child's first loader will report it
        settings = runtime.settings()._asdict()
    choice = vars(runtime.choice) | {"settings": settings}
    return {"strategy": torch.multiprocessing._sharing_strategy, "choice": choice}


def _wait_for_failed_start(popen: Any) -> tuple[int, int | None]:
    if not hasattr(popen, "pid"):  # a forkserver has sent it, but it has not been read yet
        popen.pid = forkserver.read_signed(popen.sentinel)
    return popen.pid, popen.wait()
