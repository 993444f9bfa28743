"""Every change that shmpool makes to torch and multiprocessing, and what each relies on.

Patches come in groups, and a group is applied whole or not at all. The check that a group fits, and
the list in docs/patches.md, both come from here. Patches stay for good, and pass straight through
while the pool is off.
"""

import functools
import importlib
import inspect
import sys
from typing import NamedTuple

from .. import _compat, _log
from .._runtime import runtime
from .._transport.views import REGISTERED
from .patch import Patch, within


class Group(NamedTuple):
    table: str  # the module of this package, and the name in it; empty if there is only a check
    without_it: str
    needs: tuple[str, ...] = ()  # earlier groups, "torch", or "SHMPOOL_QUEUES"
    relies_on: tuple[str, ...] = ()  # names, besides those that its patches need

    def rows(self) -> list[Patch]:
        module, _, name = self.table.partition(":")
        if not module:
            return []
        return list(getattr(importlib.import_module(f".{module}", __name__), name or "PATCHES"))

    def patches(self) -> list[Patch]:
        return [patch for patch in self.rows() if patch.applies]


GROUPS = {
    "tensors": Group("tensors", "the pool is off", ("torch",)),
    "start": Group("processes", "loaders and spawned children do not use the pool"),
    "loader": Group("loader", "loaders send their batches over a queue", ("tensors", "start")),
    "launch": Group(
        "loader:LAUNCH",
        "workers start as on stock",
        ("loader",),
        (
            *within("multiprocessing.forkserver:_forkserver.", "_preload_modules _forkserver_pid"),
            *within("multiprocessing.popen_", "forkserver:Popen#_fds spawn_posix:Popen#_fds"),
        ),
    ),
    "queues": Group("queues", "pipes and queues are as on stock", ("SHMPOOL_QUEUES",)),
    "pool deaths": Group("watching", "a Pool's deaths are not reported", ("SHMPOOL_QUEUES",)),
    "torch's Pool": Group(
        "",
        "a task that cannot be received hangs torch's Pool",
        ("tensors", "queues"),
        ("torch.multiprocessing.pool:clean_worker",),
    ),
    "pool thread": Group(
        "queues:POOL_CURE", "a Pool uses more CPU, and its end can hang", ("SHMPOOL_QUEUES",)
    ),
    "dead child": Group("processes:HANG_CURE", "a failed start can hang, as on stock"),
    "long address": Group("processes:ADDRESS_CURE", "TMPDIR must be short, as on stock"),
}


def misfit_of_torch() -> str | None:
    return misfit(GROUPS["tensors"])


def misfit(group: Group) -> str | None:
    """Why the group cannot be applied, if it cannot."""
    needs = [name for patch in group.patches() for name in (patch.name, *patch.needs)]
    for name in (*needs, *group.relies_on):
        if not _compat.exists(name):
            return _words(f"it needs {_dotted(name)}, which is missing")
    for patch in group.patches():
        if patch.only and (new := _compat.private_names_in(patch.name) - {*patch.only.split()}):
            return _words(f"{_dotted(patch.name)} now uses {min(new)}, which it does not know")
    return None


def apply(warn: bool) -> None:
    """Apply the groups that are wanted by now, and have not been tried."""
    done = runtime.patched_groups
    given = {"torch": runtime.torch_fits, "SHMPOOL_QUEUES": runtime.choice.with_queues}
    for name, group in GROUPS.items():
        if name in done or not all((given | done).get(need) for need in group.needs):
            continue
        reason = misfit(group)
        done[name] = reason is None
        if reason is None:
            for patch in group.patches():
                _make(patch)
        elif warn:
            _log.logger.warning("%s Until then, %s.", reason, group.without_it)


def _make(patch: Patch) -> None:
    if patch.make is None or patch.name in runtime.originals:
        return
    module, _, path = patch.name.partition(":")
    parent, _, attribute = path.rpartition(".")
    owner = _compat.find(f"{module}:{parent}")
    found = inspect.getattr_static(owner, attribute)
    is_wrapped = isinstance(found, classmethod | staticmethod)
    stock = runtime.originals[patch.name] = found.__func__ if is_wrapped else found
    replacement = functools.wraps(stock)(patch.make(stock))
    setattr(owner, attribute, type(found)(replacement) if is_wrapped else replacement)
    # Some functions are also called through a table.
    for table in (REGISTERED, getattr(owner, "default_collate_fn_map", {})):
        table.update({kind: replacement for kind, each in table.items() if each is stock})


def _dotted(name: str) -> str:
    return name.replace(":", ".").replace("#", ".")


def _words(reason: str) -> str:
    torch = f"torch {sys.modules['torch'].__version__} and " if "torch" in sys.modules else ""
    return (
        f"shmpool cannot work with {torch}Python {sys.version.split()[0]}: {reason}. Upgrade"
        " torch-shmpool, or use releases of torch and Python that it is tested with."
    )
