"""Turning the pool on and off, and which patches and which sharing strategy that means.

This is the one module that imports others late, since most of them need torch, and a program that
only passes arrays need not import that.
"""

import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ._base import config, log, patching, pools
from ._base.runtime import STRATEGY, runtime


class Group(NamedTuple):
    """A group of patches."""

    modules: str  # those that define them
    without_it: str
    needs: tuple[str, ...] = ()  # earlier groups, "torch", or "SHMPOOL_QUEUES"


_QUEUES = ("SHMPOOL_QUEUES",)
GROUPS = {
    "tensors": Group(
        "_tensors.strategy _tensors.storages _tensors.reducers", "the pool is off", ("torch",)
    ),
    "start": Group(
        "_multiprocessing.processes", "loaders and spawned children do not use the pool"
    ),
    "loader": Group(
        "_loader.takeover _watching.trainer",
        "loaders send their batches over a queue",
        ("tensors", "start"),
    ),
    "launch": Group("_startup.fork_server", "workers start as on stock", ("loader",)),
    "queues": Group(
        "_multiprocessing.feeder _multiprocessing.queues _multiprocessing.task_pools",
        "pipes and queues are as on stock",
        _QUEUES,
    ),
    "pool deaths": Group(
        "_multiprocessing.pool_deaths", "deaths in a Pool or an executor are not explained", _QUEUES
    ),
    "torch's Pool": Group(
        "_multiprocessing.task_pools",
        "a task that cannot be received hangs torch's Pool",
        ("tensors", "queues"),
    ),
    "pool thread": Group(
        "_multiprocessing.pool_threads", "a Pool uses more CPU, and its end can hang", _QUEUES
    ),
    "dead child": Group("_multiprocessing.processes", "a failed start can hang, as on stock"),
    "reducer": Group("_multiprocessing.reducer", "set context.reducer before importing torch"),
    "long address": Group("_multiprocessing.processes", "TMPDIR must be short, as on stock"),
}


def load(name: str) -> Any:
    """Import a module of the package that needs torch."""
    importlib.import_module("torch")  # first, since its entry point imports parts of the package
    return importlib.import_module(f".{name}", __package__)


def misfit(group: str) -> str | None:
    """Why the group cannot be applied, if it cannot."""
    for module in GROUPS[group].modules.split():
        importlib.import_module(f".{module}", __package__)
    if (reason := patching.misfit(group)) is None:
        return None
    torch = f"torch {sys.modules['torch'].__version__} and " if "torch" in sys.modules else ""
    return (
        f"shmpool cannot work with {torch}Python {sys.version.split()[0]}: {reason}. Upgrade"
        " torch-shmpool, or use releases of torch and Python that it is tested with."
    )


def register() -> None:
    """Follow the variable. Runs on import, once."""
    if runtime.on_change is _follow_choice:  # shmpool is being reloaded
        return
    runtime.on_change = _follow_choice
    runtime.choice.by_variable = config.is_opted_in()
    # Otherwise torch's entry point calls it, if the program ever imports torch.
    if "torch" in sys.modules or os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        meet_torch()
    if runtime.choice.by_variable and runtime.torch_fits is not False:
        _turn_on()


def meet_torch() -> None:
    """Teach torch the name, and bring it up to date with the choice."""
    importlib.import_module("torch")
    if runtime.torch_fits is not None:
        return
    reason = misfit("tensors")
    runtime.torch_fits = reason is None
    if reason is None:
        load("_tensors.strategy").intercept(_select)
        if patching.applied:
            _follow_choice()
        return
    runtime.choice.on = False
    if runtime.choice.by_variable and _is_first_process():
        log.logger.warning("SHMPOOL is set but has no effect. %s", reason)


def enable(settings: config.Settings) -> None:
    if config.compared_side() == "stock":
        return
    meet_torch()
    if not runtime.torch_fits:
        raise RuntimeError(misfit("tensors"))
    # A dataset's module may call this in a worker, where the pool is the trainer's to size. And a
    # spawned child runs the script's top level again: as a rank, it can wait for its first loader.
    if not runtime.in_worker:
        if not _is_starting_up():
            pools.configure_batch_pool(settings)
        runtime.choice.settings = settings
    _turn_on()


def disable() -> None:
    choice = runtime.choice
    if not choice.on:
        return
    choice.on = False
    if choice.strategy == STRATEGY:
        choice.strategy = choice.previous
    _follow_choice()
    pools.give_back_free_memory()


def _turn_on() -> None:
    choice = runtime.choice
    if runtime.torch_fits and load("_tensors.strategy").current() != STRATEGY:
        choice.previous = load("_tensors.strategy").current()
    choice.on, choice.strategy = True, STRATEGY
    choice.with_queues = (
        not config.is_switched_off("SHMPOOL_QUEUES")
        if choice.settings is None
        else choice.settings.queues
    )
    _follow_choice()


def _follow_choice() -> None:
    """A process that is off needs the patches too, once it holds blocks or has been on."""
    given = {"torch": runtime.torch_fits, "SHMPOOL_QUEUES": runtime.choice.with_queues}
    for name, group in GROUPS.items():
        if name in patching.applied or not all(map((given | patching.applied).get, group.needs)):
            continue
        if (reason := misfit(name)) is None:
            patching.apply(name)
            continue
        patching.applied[name] = False
        if _is_first_process():
            log.logger.warning("%s Until then, %s.", reason, group.without_it)
    if runtime.torch_fits and runtime.choice.strategy is not None:
        load("_tensors.strategy").record(runtime.choice.strategy)


def _select(name: str, original: Callable[[str], None]) -> None:
    choice = runtime.choice
    if name != STRATEGY:
        original(name)
        choice.strategy = choice.strategy and name
        if not choice.by_variable:
            disable()
    elif choice.on and runtime.batch_pool is not None:
        _turn_on()
    else:
        enable(choice.settings or config.resolve())


def _is_first_process() -> bool:
    return multiprocessing.parent_process() is None and not _is_starting_up()


def _is_starting_up() -> bool:
    return getattr(multiprocessing.current_process(), "_inheriting", False)
