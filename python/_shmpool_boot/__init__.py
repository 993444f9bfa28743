"""The entry point that ``import torch`` calls, in every program on a machine that has shmpool.

It lives outside the package, so that a program which has not opted in loads nothing more.
"""

import importlib
import logging
import os
import sys


def _is_opted_in() -> bool:
    """The package reads the variable in the same way, once it is loaded."""
    value = os.environ.get("SHMPOOL", "").strip().strip("'\"").strip()
    return value.lower() not in ("", "0", "false", "no", "off")


def on_torch_import() -> None:
    """An exception here would break ``import torch``."""
    side = os.environ.get("_SHMPOOL_COMPARE_SIDE")  # `shmpool compare` overrules the variable
    if "shmpool" in sys.modules or (side == "shmpool" if side else _is_opted_in()):
        try:
            importlib.import_module("shmpool._activate").meet_torch()
        except Exception as error:
            logging.getLogger("shmpool").warning("shmpool is off: it failed to load: %r", error)
    if side:  # after shmpool's patches, so that their time is measured too
        try:
            importlib.import_module("_shmpool_boot.compare.probe").install()
        except Exception as error:
            logging.getLogger("shmpool").warning("shmpool compare cannot watch loaders: %r", error)
