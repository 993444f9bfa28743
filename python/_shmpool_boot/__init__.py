"""The part of shmpool that runs in processes which may never use it.

It lives outside the package because importing ``shmpool`` imports torch and registers the
strategy's name, and neither may happen unasked.
"""

import importlib
import logging
import os
import sys
from typing import Any

OFF = ("", "0", "false", "no", "off")

inherited: Any = None


def variable(name: str) -> str:
    """Read a variable without the spaces and quotes that env files leave around it."""
    return os.environ.get(name, "").strip().strip("'\"").strip()


def opted_in() -> bool:
    """A malformed value counts, so that the first loader can report it."""
    return variable("SHMPOOL").lower() not in OFF


def on_torch_import() -> None:
    """The ``torch.backends`` entry point. An exception here would break ``import torch``."""
    if inherited is not None or opted_in():
        try:
            importlib.import_module("shmpool")
        except Exception as error:
            logging.getLogger("shmpool").warning("shmpool is off: it failed to load: %r", error)


class Bequest:
    """A parent's choice of strategy, which takes effect in the child that unpickles it."""

    def __init__(self, choice: Any) -> None:
        self.choice = choice

    def __setstate__(self, state: dict[str, Any]) -> None:
        global inherited
        inherited = self.choice = state["choice"]
        if "torch" in sys.modules:
            importlib.import_module("shmpool._torch.strategy").adopt(inherited)
