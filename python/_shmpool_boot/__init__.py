"""The part of shmpool that runs in processes which may never use it.

It lives outside the package because importing ``shmpool`` imports torch and registers the
strategy's name, and neither may happen unasked. So what a parent passes to a spawned child waits
here, as plain values, until the child imports torch.
"""

import importlib
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

OFF = ("", "0", "false", "no", "off")
ENDS = "_shmpool_ends"  # the attribute in which a Connection keeps its channels


class Admission:
    """A pool's descriptor, and that of the slot which owns a spawned child's first messages."""

    def __init__(self, pool_fd: int, slot_fd: int) -> None:
        self.pool_fd, self.slot_fd = pool_fd, slot_fd

    def __reduce__(self) -> tuple[Any, ...]:
        duplicate = sys.modules["multiprocessing.reduction"].DupFd
        return _admit, (duplicate(self.pool_fd), duplicate(self.slot_fd))


class ChildSettings:
    """A parent's choice of strategy and its sharing pool, for the child that unpickles them."""

    def __init__(self, choice: dict[str, Any], admit: Callable[[], Admission | None]) -> None:
        self.choice, self.admit = choice, admit

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self.choice, self.admit())


class PoolResults:
    """Stands in for the result queue of a Pool's process, whose first task may import torch."""

    def __init__(self, queue: Any) -> None:
        self._queue, self._reader = queue, queue._reader

    def put(self, result: Any) -> None:
        arrivals.put_result(self._queue, result)


class Arrivals:
    """What has come from the parent, and the functions that shmpool sets once it is loaded."""

    def __init__(self) -> None:
        self.settings: ChildSettings | None = None
        self.admissions: list[Admission] = []
        self.on_settings: Callable[[ChildSettings], None] | None = None
        self.on_connection: Callable[[Any], object] | None = None
        self.put_result: Callable[[Any, Any], None] = lambda queue, result: queue.put(result)


arrivals = Arrivals()


def variable(name: str) -> str:
    """Read a variable without the spaces and quotes that env files leave around it."""
    return os.environ.get(name, "").strip().strip("'\"").strip()


def opted_in() -> bool:
    """A malformed value counts, so that the first loader can report it."""
    return variable("SHMPOOL").lower() not in OFF


def on_torch_import() -> None:
    """The ``torch.backends`` entry point. An exception here would break ``import torch``."""
    if arrivals.settings is not None or opted_in():
        try:
            importlib.import_module("shmpool")
        except Exception as error:
            logging.getLogger("shmpool").warning("shmpool is off: it failed to load: %r", error)


def rebuild_connection(rebuild: Callable[..., Any], arguments: tuple[Any], ends: bytes) -> Any:
    connection = rebuild(*arguments)
    setattr(connection, ENDS, ends)
    if arrivals.on_connection is not None:
        arrivals.on_connection(connection)
    return connection


def _admit(pool: Any, slot: Any) -> Admission:
    admission = Admission(pool.detach(), slot.detach())
    os.set_inheritable(admission.pool_fd, False)
    os.set_inheritable(admission.slot_fd, False)
    arrivals.admissions.append(admission)
    return admission


def _inherit(choice: dict[str, Any], admission: Admission | None) -> ChildSettings:
    settings = arrivals.settings = ChildSettings(choice, lambda: admission)
    if arrivals.on_settings is not None:
        arrivals.on_settings(settings)
    elif "torch" in sys.modules:
        importlib.import_module("shmpool")
    return settings
