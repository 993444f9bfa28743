"""Replacing functions of torch and multiprocessing.

Each patch stands beside its code, under `patch`, which names what it needs of stock. Patches come
in groups, and a group is applied whole or not at all. They stay for good, since what was made with
the pool on needs them. private_names.py says how names are written.

A patch has the parameters of the function that it replaces, and may add two that are keyword-only.
`original` is that function. `is_finalizing` is the one of `sys`, for a patch that can run while the
interpreter ends, when its module's names may be gone.
"""

import collections
import functools
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeVar

from . import private_names

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class Patch(NamedTuple):
    name: str
    function: Function  # its docstring is the row in the docs
    only: str | None
    is_automatic: bool


patches = collections.defaultdict[str, list[Patch]](list)  # by group
needed_names = collections.defaultdict[str, list[str]](list)
applied: dict[str, bool] = {}  # the groups that have been tried, and whether each has fitted
originals: dict[str, Function] = {}
_locks: dict[int, Any] = {}  # by pid, since a fork may find its parent's taken


def patch(
    group: str, name: str, *needs: str, only: str | None = None, is_automatic: bool = True
) -> Callable[[F], F]:
    """Register a function as the replacement for `name`.

    Args:
        group: The group that the patch is applied with.
        name: What it replaces.
        needs: The private names that it uses.
        only: For a patch that does not call the original: the private names which that may use.
            One more would mean a change that the patch does not know of.
        is_automatic: False if the patch's own code applies it.
    """

    def register(function: F) -> F:
        patches[group].append(Patch(name, function, only, is_automatic))
        relies_on(group, name, *needs)
        return function

    return register


def relies_on(group: str, *names: str) -> None:
    needed_names[group] += names


def within(owner: str, names: str) -> list[str]:
    return [owner + name for name in names.split()]


def misfit(group: str) -> str | None:
    """Why the group cannot be applied, if it cannot."""
    for name in needed_names[group]:
        if not private_names.exists(name):
            return f"it needs {_dotted(name)}, which is missing"
    for each in patches[group]:
        if new := _unknown_names(each, private_names.find(each.name)):
            return f"{_dotted(each.name)} now uses {min(new)}, which it does not know"
    return None


def apply(group: str) -> None:
    """Call this only if the group fits. Nothing is imported under the lock."""
    automatic = [each for each in patches[group] if each.is_automatic]
    owners = [private_names.find(_split(each.name)[0]) for each in automatic]
    with _locks.setdefault(os.getpid(), threading.RLock()):
        for each, owner in zip(automatic, owners, strict=True):
            if each.name not in originals:
                originals[each.name] = _replace(owner, each)
        applied[group] = True


def apply_to_class(kind: type, group: str, functions: Iterable[Function]) -> bool:
    """Patch the methods of a class that is like stock's. Returns whether they fit."""
    chosen = [each for each in patches[group] if each.function in functions]
    with _locks.setdefault(os.getpid(), threading.RLock()):
        if "_shmpool_fits" not in vars(kind):
            methods = [getattr(kind, _split(each.name)[1], None) for each in chosen]
            fits = all(methods) and not any(map(_unknown_names, chosen, methods))
            for each in chosen if fits else ():
                _replace(kind, each)
            kind._shmpool_fits = fits  # type: ignore[attr-defined]
        return bool(vars(kind)["_shmpool_fits"])


def _replace(owner: object, patch: Patch) -> Function:
    attribute = _split(patch.name)[1]
    found = inspect.getattr_static(owner, attribute)
    if isinstance(found, property) and found.fset is not None:  # its setter is replaced
        setattr(owner, attribute, found.setter(_bound(patch.function, found.fset)))
        return found.fset
    is_wrapped = isinstance(found, classmethod | staticmethod)
    original: Function = found.__func__ if is_wrapped else found
    replacement = _bound(patch.function, original)
    setattr(owner, attribute, type(found)(replacement) if is_wrapped else replacement)
    # Some functions are also called through a table.
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    for table in (reducers, getattr(owner, "default_collate_fn_map", {})):
        table.update({kind: replacement for kind, each in table.items() if each is original})
    return original


def _bound(function: Function, original: Function) -> Function:
    """A copy with defaults, since a wrapper would add a call to every use."""
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    given = {"original": original, "is_finalizing": sys.is_finalizing}
    copy.__kwdefaults__ = (function.__kwdefaults__ or {}) | given
    return functools.wraps(original)(copy)


def _unknown_names(patch: Patch, function: object) -> set[str]:
    return set() if patch.only is None else private_names.used_by(function) - {*patch.only.split()}


def _split(name: str) -> tuple[str, str]:
    """The name of the owner, and that of its attribute."""
    module, _, path = name.partition(":")
    parent, _, attribute = path.rpartition(".")
    return f"{module}:{parent}", attribute


def _dotted(name: str) -> str:
    return name.replace(":", ".").replace("#", ".")
