"""What happens as a process starts: it learns the strategy, and gets the pools that it needs."""

import contextlib
import importlib
import os
import re
from collections.abc import Callable
from multiprocessing import context, forkserver
from typing import Any

from . import _core, _errors
from ._descriptor import Descriptor
from ._diagnostics import task_pools
from ._queues import tasks
from ._runtime import Choice, runtime
from ._transport.attachments import Launch
from ._transport.destinations import Ticket

_LONGEST_SOCKET_PATH = 107


class _OpenDirectories(dict[str, int]):
    def __missing__(self, directory: str) -> int:
        return self.setdefault(directory, os.open(directory, os.O_PATH))


class _Inheritance:
    """The parent's choice and its sharing pool, for the spawned child that unpickles them."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def __reduce__(self) -> tuple[Any, ...]:
        launch, choice, pool = self._launch, runtime.choice, runtime.sharing_pool
        launch.popen = context.get_spawning_popen()
        settings = None
        with _errors.ignoring(ValueError):  # the child's first loader will report it
            settings = runtime.settings()
        address = None
        if choice.on and pool is not None:
            with _errors.ignoring(_core.Shortage, OSError):  # it can make a pool of its own
                launch.owner_in(pool)
                address = pool.address()
        return _inherit, (vars(choice) | {"settings": settings}, launch.tickets([]), address)


def _inherit(choice: dict[str, Any], tickets: list[Ticket], address: bytes | None) -> None:
    runtime.choice = Choice(**choice)
    runtime.on_change()
    for ticket in tickets:
        runtime.inherited_slots.append(Descriptor(ticket.slot.detach()))
        file = Descriptor(ticket.pool.detach())
        with _errors.ignoring(_core.Shortage, _core.ForeignFile, OSError):
            runtime.sharing_pool = _core.Pool.attach(runtime.headroom(), file.fd)
    if address is not None and not tickets:  # its ticket came with an earlier part of the process
        with _errors.ignoring(_core.Shortage, _core.ForeignFile, _core.StaleHandle, OSError):
            runtime.sharing_pool = _core.Pool.fetch(runtime.headroom(), address)


def starting(stock: Callable[..., Any]) -> Callable[..., Any]:
    def start(process: Any) -> None:
        if runtime.choice.strategy is None:
            stock(process)
            return
        if runtime.choice.on:
            tasks.mark_channels(process)
            task_pools.note_start(process)
            runtime.open_sharing_pool()  # before the child exists, so that they have the same one
        with Launch() as launch:
            # With the process, because a forkserver misses later changes to the environment.
            process._config["shmpool"] = _Inheritance(launch)
            try:
                with _for_loaders(process):
                    stock(process)
            except BrokenPipeError:
                if not hasattr(launch.popen, "sentinel"):  # there is no child yet
                    raise
                pid, code = _wait_for_failed_start(launch.popen)
                raise RuntimeError(
                    f"shmpool: process {pid} ended with exit code {code} while it was reading its"
                    " arguments. It may have said why on stderr, above."
                ) from None
            finally:
                del process._config["shmpool"]
        if runtime.choice.on:
            _core.start_housekeeping()  # what the child reserves may outlast it

    return start


def _for_loaders(process: Any) -> Any:
    if not runtime.patched_groups.get("loader"):
        return contextlib.nullcontext()
    return importlib.import_module("._loader.iterators", __package__).starting(process)


def closing_childs_end(stock: Callable[..., Any]) -> Callable[..., Any]:
    def spawnv_passfds(path: Any, args: Any, passfds: list[int]) -> Any:
        """Python keeps the pipe's reading end while it writes, so a dead child blocks it."""
        pid = stock(path, args, passfds)
        command = " ".join(map(os.fsdecode, args))
        found = re.search(r"pipe_handle=(\d+)", command)
        if runtime.choice.on and found and "--multiprocessing-fork" in command:
            with open(os.devnull) as nothing:  # the number stays taken, since Python closes it
                os.dup2(nothing.fileno(), int(found[1]), inheritable=False)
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


def _wait_for_failed_start(popen: Any) -> tuple[int, int | None]:
    if not hasattr(popen, "pid"):  # a forkserver has sent it, but it has not been read yet
        popen.pid = forkserver.read_signed(popen.sentinel)
    return popen.pid, popen.wait()
