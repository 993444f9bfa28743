"""Torch's record of the sharing strategy."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch.multiprocessing

from .._runtime import STRATEGY


def current() -> str:
    return torch.multiprocessing._sharing_strategy


def record(name: str) -> None:
    torch.multiprocessing._sharing_strategy = name


def intercept(select: Callable[[str, Callable[[str], None]], None]) -> None:
    """Have `select` called with each new strategy, and with torch's own function.

    The function is changed in place, since scripts import it by name before they import us.
    """
    torch.multiprocessing._all_sharing_strategies.add(STRATEGY)
    function = inspect.unwrap(torch.multiprocessing.set_sharing_strategy)
    stock = function.stock = getattr(function, "stock", None) or types.FunctionType(
        function.__code__, function.__globals__
    )

    def set_sharing_strategy(new_strategy: str, *, _select: Any = None) -> None:
        _select(new_strategy)

    function.__code__ = set_sharing_strategy.__code__
    function.__kwdefaults__ = {"_select": lambda name: select(name, stock)}
