"""Turning the pool on and off, and what that means for torch's sharing strategy."""

import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any

import _shmpool_boot

from . import _config, _log, _patches
from ._runtime import STRATEGY, runtime


def register() -> None:
    """Follow the variable. Runs on import, once."""
    if runtime.on_change is _follow_choice:  # shmpool is being reloaded
        return
    runtime.on_change = _follow_choice
    runtime.choice.by_variable = _shmpool_boot.opted_in()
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
    misfit = _patches.misfit_of_torch()
    runtime.torch_fits = misfit is None
    if misfit is None:
        _selection().intercept(_select)
        if runtime.originals:
            _follow_choice()
        return
    runtime.choice.on = False
    if runtime.choice.by_variable and _is_first_process():
        _log.logger.warning("SHMPOOL is set but has no effect. %s", misfit)


def enable(settings: _config.Settings) -> None:
    meet_torch()
    if not runtime.torch_fits:
        raise RuntimeError(_patches.misfit_of_torch())
    # A dataset's module may call this in a worker, where the pool is the trainer's to size. And a
    # spawned child runs the script's top level again: as a rank, it can wait for its first loader.
    if not runtime.in_worker:
        if not _is_starting_up():
            runtime.configure(settings)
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
    runtime.give_back_free_memory()


def _turn_on() -> None:
    choice = runtime.choice
    if runtime.torch_fits and _selection().current() != STRATEGY:
        choice.previous = _selection().current()
    choice.on, choice.strategy = True, STRATEGY
    choice.with_queues = (
        not _config.is_switched_off("SHMPOOL_QUEUES")
        if choice.settings is None
        else choice.settings.queues
    )
    _follow_choice()


def _follow_choice() -> None:
    """A process that is off needs the patches too, once it holds blocks or has been on."""
    _patches.apply(warn=_is_first_process())
    if runtime.torch_fits and runtime.choice.strategy is not None:
        _selection().record(runtime.choice.strategy)


def _select(name: str, stock: Callable[[str], None]) -> None:
    choice = runtime.choice
    if name != STRATEGY:
        stock(name)
        choice.strategy = choice.strategy and name
        if not choice.by_variable:
            disable()
    elif choice.on and runtime.batch_pool is not None:
        _turn_on()
    else:
        enable(choice.settings or _config.resolve())


def _selection() -> Any:
    return importlib.import_module("._torch.selection", __package__)


def _is_first_process() -> bool:
    return multiprocessing.parent_process() is None and not _is_starting_up()


def _is_starting_up() -> bool:
    return getattr(multiprocessing.current_process(), "_inheriting", False)
