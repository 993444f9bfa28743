"""What happens as a process starts: it learns the strategy, and gets the pools that it needs."""

import contextlib
import functools
import os
import re
import types
from collections.abc import Callable
from multiprocessing import context, forkserver
from typing import Any

from .._base import _core, pools
from .._base.descriptors import Descriptor
from .._base.errors import OutOfSharedMemoryError
from .._base.interrupts import ignoring, is_interrupt
from .._base.patching import Function, patch, within
from .._base.runtime import Choice, runtime
from .._codec.attachments import ChildStart
from .._codec.destinations import Ticket
from . import pool_deaths, task_pools

_LONGEST_SOCKET_PATH = 107
_EARLY = "_shmpool_early"  # the attribute with what a child is to load first

# The layers above add to this what is to be done around the start of any process. Each is given
# the process, and the list of what it loads first.
around_start: list[Callable[[Any, list[object]], contextlib.AbstractContextManager[None]]] = []


class _Inheritance:
    """The parent's choice and its sharing pool, for the spawned child that unpickles them."""

    def __init__(self, child_start: ChildStart) -> None:
        self._child_start = child_start

    def __reduce__(self) -> tuple[Any, ...]:
        child_start, choice, pool = self._child_start, runtime.choice, runtime.sharing_pool
        child_start.popen = context.get_spawning_popen()
        settings = None
        with ignoring(ValueError):  # the child's first loader will report it
            settings = runtime.settings()
        address = None
        if choice.on and pool is not None:
            with ignoring(OutOfSharedMemoryError, OSError):  # it can make a pool of its own
                child_start.owner_in(pool)
                address = pool.address()
        tickets = child_start.tickets(set())
        return _inherit, (vars(choice) | {"settings": settings}, tickets, address)


def target_of(process: Any) -> str:
    """As ``module:name``, if it is a function. A subclass may have a `_target` of any kind."""
    target = vars(process).get("_target")
    return f"{target.__module__}:{target.__name__}" if type(target) is types.FunctionType else ""


def _inherit(choice: dict[str, Any], tickets: list[Ticket], address: bytes | None) -> None:
    runtime.choice = Choice(**choice)
    runtime.on_change()
    for ticket in tickets:
        runtime.inherited_slots.append(Descriptor(ticket.slot.detach()))
        file = Descriptor(ticket.pool.detach())
        with ignoring(OutOfSharedMemoryError, _core.ForeignFile, OSError):
            runtime.sharing_pool = _core.Pool.attach(runtime.headroom(), file.fd)
    if address is not None and not tickets:  # its ticket came with an earlier part of the process
        with ignoring(OutOfSharedMemoryError, _core.ForeignFile, _core.StaleHandle, OSError):
            runtime.sharing_pool = _core.Pool.fetch(runtime.headroom(), address)


@patch(
    "start",
    "multiprocessing.process:BaseProcess.start",
    *within("multiprocessing.process:BaseProcess#", "_target _args _kwargs _popen"),
)
def patch_start(process: Any, *, original: Function) -> None:
    """Passes on the choice and the pools, and takes over a loader's worker."""
    if runtime.choice.strategy is None:
        original(process)
        return
    if runtime.choice.on:
        target = target_of(process)
        task_pools.mark_channels(process, target)
        pool_deaths.note_start(process, target)
        pools.open_sharing_pool()  # before the child exists, so that they have the same one
    with ChildStart() as child_start:
        # With the process, because a forkserver misses later changes to the environment. It
        # stands first, since the child must load it before the process's own attributes.
        early: list[object] = [_Inheritance(child_start)]
        object.__setattr__(process, "__dict__", {_EARLY: None} | vars(process) | {_EARLY: early})
        try:
            with contextlib.ExitStack() as stack:
                for around in around_start:
                    stack.enter_context(around(process, early))
                original(process)
        except BrokenPipeError as error:
            # Without a sentinel there is no child yet.
            if is_interrupt(error) or not hasattr(child_start.popen, "sentinel"):
                raise
            pid, code = _wait_for_failed_start(child_start.popen)
            raise RuntimeError(
                f"shmpool: process {pid} ended with exit code {code} while it was reading its"
                " arguments. It may have said why on stderr, above."
            ) from None
        finally:
            del vars(process)[_EARLY]
    if runtime.choice.on:
        _core.start_housekeeping()  # what the child reserves may outlast it


@patch(
    "dead child",
    "multiprocessing.util:spawnv_passfds",
    "multiprocessing.spawn:spawn_main#pipe_handle",
)
def patch_spawnv_passfds(path: Any, args: Any, passfds: list[int], *, original: Function) -> Any:
    """Turns the death of a child that is reading its arguments from a hang into an error.

    Python keeps the pipe's reading end while it writes, so a dead child blocks it.
    """
    pid = original(path, args, passfds)
    command = " ".join(map(os.fsdecode, args))
    found = re.search(r"pipe_handle=(\d+)", command)
    if runtime.choice.on and found and "--multiprocessing-fork" in command:
        with open(os.devnull) as nothing:  # the number stays taken, since Python closes it
            os.dup2(nothing.fileno(), int(found[1]), inheritable=False)
    return pid


@patch("long address", "multiprocessing.connection:arbitrary_address")
def patch_arbitrary_address(family: str, *, original: Function) -> Any:
    """Lets the sockets of a forkserver or a manager work in a `TMPDIR` of any length."""
    address = original(family)
    if runtime.choice.on and family == "AF_UNIX":
        directory, name = os.path.split(address)
        if len(os.fsencode(address)) > _LONGEST_SOCKET_PATH:
            return f"/proc/{os.getpid()}/fd/{_open_directory(directory, os.getpid())}/{name}"
    return address


@functools.cache
def _open_directory(directory: str, _pid: int) -> int:
    """A forked child opens it anew, since it may have closed what it inherited."""
    return os.open(directory, os.O_PATH)


def _wait_for_failed_start(popen: Any) -> tuple[int, int | None]:
    if not hasattr(popen, "pid"):  # a forkserver has sent it, but it has not been read yet
        popen.pid = forkserver.read_signed(popen.sentinel)
    return popen.pid, popen.wait()
