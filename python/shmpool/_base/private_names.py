"""Finding the private names of torch and multiprocessing that shmpool relies on.

A name is written ``module:attribute.attribute``. One that exists only on instances, or as an
argument, is written ``module:Owner#name``, and is looked for in the owner's code.
"""

import functools
import importlib
import inspect
from typing import Any


def find(name: str) -> Any:
    module, _, path = name.partition(":")
    return functools.reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))


def exists(name: str) -> bool:
    owner, _, member = name.partition("#")
    try:
        found = find(owner)
    except (ImportError, AttributeError):
        return False
    return not member or member in _names_in(found)


def used_by(function: object) -> set[str]:
    """The private attributes that a function uses."""
    return {each for each in _names_in(function) if each.startswith("_")}


def _names_in(owner: Any) -> set[str]:
    functions = vars(owner).values() if inspect.isclass(owner) else [owner]
    codes = [inspect.unwrap(each).__code__ for each in functions if inspect.isfunction(each)]
    return {name for code in codes for name in code.co_names + code.co_varnames}
