"""Turning the pool on and off, and what that means for torch's sharing strategy."""

import contextlib
import dataclasses
import inspect
import multiprocessing
import types
from typing import Any

import torch.multiprocessing

import _shmpool_boot

from .. import _config, _core, _pool
from .._log import logger
from . import fit

NAME = "shmpool"


@dataclasses.dataclass
class _Choice:
    on: bool = False
    by_variable: bool = False  # then selecting another strategy leaves batches in the pool
    previous: str = "file_descriptor"
    settings: _config.Settings | None = None  # None until the variables have been read


_choice = _Choice()
_hooked = False


def is_on() -> bool:
    return _choice.on


def register() -> None:
    """Teach torch the name, and follow the parent or the variable. Runs once, on import."""
    _choice.by_variable = _shmpool_boot.opted_in()
    try:
        fit.require()
    except RuntimeError as error:
        if _choice.by_variable and multiprocessing.parent_process() is None and not _starting_up():
            logger.warning("SHMPOOL is set but has no effect. %s", error)
        return
    torch.multiprocessing._all_sharing_strategies.add(NAME)
    _intercept_selection()
    if _shmpool_boot.inherited is not None:
        adopt(_shmpool_boot.inherited)
    elif _choice.by_variable:
        _turn_on()


def enable(settings: _config.Settings) -> None:
    fit.require()
    # A spawned child runs the script's top level again. If it is a worker it needs no pool of
    # its own, and if it is a rank it can wait for its first loader.
    if not _starting_up():
        _pool.configure(settings)
    _choice.settings = settings
    _turn_on()


def disable() -> None:
    if not _choice.on:
        return
    _choice.on = False
    if torch.multiprocessing._sharing_strategy == NAME:
        torch.multiprocessing._sharing_strategy = _choice.previous
    if _choice.settings is not None:
        _pool.let_go(_choice.settings)


def pool_for_loader() -> tuple[_core.Pool, _config.Settings]:
    if _choice.settings is not None:
        return _pool.ensure(_choice.settings), _choice.settings
    _config.switch("SHMPOOL")
    settings = _config.resolve()
    pool = _pool.ensure(settings)
    _choice.settings = settings
    return pool, settings


def bequest() -> _shmpool_boot.Bequest:
    """The choice in plain values, which a child can unpickle without importing torch."""
    settings = _choice.settings
    with contextlib.suppress(ValueError):  # the child's first loader will report it
        settings = settings or _config.resolve()
    strategy = torch.multiprocessing._sharing_strategy
    return _shmpool_boot.Bequest(
        (strategy, _choice.on, _choice.by_variable, _choice.previous, settings and tuple(settings))
    )


def adopt(choice: tuple[Any, ...]) -> None:
    _install_hooks()
    strategy, _choice.on, _choice.by_variable, _choice.previous, settings = choice
    _choice.settings = settings and _config.Settings(*settings)
    torch.multiprocessing._sharing_strategy = strategy


def _turn_on() -> None:
    _install_hooks()
    if torch.multiprocessing._sharing_strategy != NAME:
        _choice.previous = torch.multiprocessing._sharing_strategy
    torch.multiprocessing._sharing_strategy = NAME
    _choice.on = True


def _install_hooks() -> None:
    """They stay for good, and pass straight through while the pool is off."""
    global _hooked
    if not _hooked:
        from . import iterators, processes, storages

        _hooked = True
        storages.install(is_on)
        iterators.install()
        processes.install(is_on, pool_for_loader, bequest)


def _intercept_selection() -> None:
    """Change the function in place, since scripts import it by name before they import us."""
    function = inspect.unwrap(torch.multiprocessing.set_sharing_strategy)
    stock = types.FunctionType(function.__code__, function.__globals__)

    def select(name: str) -> None:
        if name != NAME:
            stock(name)
            if not _choice.by_variable:
                disable()
        elif _choice.on and _pool.current is not None:
            _turn_on()
        else:
            enable(_choice.settings or _config.resolve())

    def set_sharing_strategy(new_strategy: str, *, _select: Any = None) -> None:
        _select(new_strategy)

    function.__code__ = set_sharing_strategy.__code__
    function.__kwdefaults__ = {"_select": select}


def _starting_up() -> bool:
    return getattr(multiprocessing.current_process(), "_inheriting", False)
