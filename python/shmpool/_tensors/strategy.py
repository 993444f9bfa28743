"""Torch's record of the sharing strategy."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch.multiprocessing

from .._base.patching import Function, patch, within
from .._base.runtime import STRATEGY


def current() -> str:
    return torch.multiprocessing._sharing_strategy


def record(name: str) -> None:
    torch.multiprocessing._sharing_strategy = name


@patch(
    "tensors",
    "torch.multiprocessing:set_sharing_strategy",
    *within("torch.multiprocessing:", "_all_sharing_strategies _sharing_strategy"),
    is_automatic=False,
)
def intercept(select: Callable[[str, Function], None]) -> Function:
    """Accepts the name `shmpool`. Its code is swapped in place, for scripts that imported it by
    name before they imported shmpool.

    `select` is called with each new strategy, and with torch's own function.
    """
    torch.multiprocessing._all_sharing_strategies.add(STRATEGY)
    function: Any = inspect.unwrap(torch.multiprocessing.set_sharing_strategy)
    original = function.stock = getattr(function, "stock", None) or types.FunctionType(
        function.__code__, function.__globals__
    )

    def set_sharing_strategy(new_strategy: str, *, _select: Any = None) -> None:
        _select(new_strategy)

    function.__code__ = set_sharing_strategy.__code__
    function.__kwdefaults__ = {"_select": lambda name: select(name, original)}
    return original
