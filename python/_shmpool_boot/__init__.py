"""The entry point that ``import torch`` calls, in every program on a machine that has shmpool.

It lives outside the package, so that a program which has not opted in loads nothing more.
"""

import importlib
import logging
import os
import sys

OFF = ("", "0", "false", "no", "off")


def variable(name: str) -> str:
    """Read a variable without the spaces and quotes that env files leave around it."""
    return os.environ.get(name, "").strip().strip("'\"").strip()


def opted_in() -> bool:
    """A malformed value counts, so that the first loader can report it."""
    return variable("SHMPOOL").lower() not in OFF


def on_torch_import() -> None:
    """An exception here would break ``import torch``."""
    if "shmpool" in sys.modules or opted_in():
        try:
            importlib.import_module("shmpool._strategy").meet_torch()
        except Exception as error:
            logging.getLogger("shmpool").warning("shmpool is off: it failed to load: %r", error)
