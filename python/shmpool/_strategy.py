"""Turning the pool on and off, and what that means for torch's sharing strategy."""

import inspect
import multiprocessing
import types
from typing import Any

import torch.multiprocessing

import _shmpool_boot

from . import _config, _core, _errors, _log, _patches
from ._queues import pipes, tasks
from ._runtime import Choice, runtime
from ._storage import STRATEGY
from ._transport import attachments


def register() -> None:
    """Teach torch the name, and follow the parent or the variable. Runs on import, once."""
    arrivals = _shmpool_boot.arrivals
    if arrivals.on_settings is _adopt:  # shmpool is being reloaded
        return
    runtime.choice.by_variable = _shmpool_boot.opted_in()
    is_first_process = multiprocessing.parent_process() is None and not _is_starting_up()
    try:
        _patches.check()
    except RuntimeError as error:
        if runtime.choice.by_variable and is_first_process:
            _log.logger.warning("SHMPOOL is set but has no effect. %s", error)
        return
    torch.multiprocessing._all_sharing_strategies.add(STRATEGY)
    _intercept_selection()
    arrivals.on_settings, arrivals.on_connection = _adopt, pipes.ends_of
    arrivals.put_result = tasks.put_result
    runtime.on_attach = _patches.apply
    if arrivals.settings is not None:
        _adopt(arrivals.settings)
    elif runtime.choice.by_variable:
        _turn_on()


def enable(settings: _config.Settings) -> None:
    _patches.check()
    # A dataset's module may call this in a worker, where the pool is the trainer's to size. And a
    # spawned child runs the script's top level again: as a rank, it can wait for its first loader.
    if not runtime.in_worker:
        if not _is_starting_up():
            runtime.configure(settings)
        runtime.choice.settings = settings
    _turn_on()


def disable() -> None:
    if not runtime.choice.on:
        return
    runtime.choice.on = False
    if torch.multiprocessing._sharing_strategy == STRATEGY:
        torch.multiprocessing._sharing_strategy = runtime.choice.previous
    runtime.give_back_free_memory()


def _adopt(inherited: _shmpool_boot.ChildSettings) -> None:
    _patches.apply()
    choice = inherited.choice["choice"]
    settings = choice["settings"] and _config.Settings(**choice["settings"])
    runtime.choice = Choice(**choice | {"settings": settings})
    torch.multiprocessing._sharing_strategy = inherited.choice["strategy"]
    if (admission := inherited.admit()) in _shmpool_boot.arrivals.admissions:
        with _errors.ignoring(_core.Shortage, _core.ForeignFile, OSError):
            runtime.sharing_pool = attachments.enter(admission)


def _turn_on() -> None:
    _patches.apply()
    if torch.multiprocessing._sharing_strategy != STRATEGY:
        runtime.choice.previous = torch.multiprocessing._sharing_strategy
    torch.multiprocessing._sharing_strategy = STRATEGY
    runtime.choice.on = True


def _intercept_selection() -> None:
    """Change the function in place, since scripts import it by name before they import us."""
    function = inspect.unwrap(torch.multiprocessing.set_sharing_strategy)
    stock = getattr(function, "stock", None) or types.FunctionType(
        function.__code__, function.__globals__
    )

    def select(name: str) -> None:
        if name != STRATEGY:
            stock(name)
            if not runtime.choice.by_variable:
                disable()
        elif runtime.choice.on and runtime.batch_pool is not None:
            _turn_on()
        else:
            enable(runtime.choice.settings or _config.resolve())

    def set_sharing_strategy(new_strategy: str, *, _select: Any = None) -> None:
        _select(new_strategy)

    function.stock = stock
    function.__code__ = set_sharing_strategy.__code__
    function.__kwdefaults__ = {"_select": select}


def _is_starting_up() -> bool:
    return getattr(multiprocessing.current_process(), "_inheriting", False)
