"""The last module that the loaders' fork server preloads.

It is outside the package so that it can see whether the server has imported torch already.
"""

import importlib
import json
import logging
import os
import sys


def _preload(request: str) -> None:
    # Older Pythons do not give the server its parent's path, where another torch may come first.
    sys.path[:], modules = json.loads(request)
    had_torch = "torch" in sys.modules
    try:
        importlib.import_module("shmpool._startup.fork_server").prepare(modules, had_torch)
    except Exception as error:  # it would end the server, though its children may do without
        logging.getLogger("shmpool").warning("shmpool could not preload a fork server: %r", error)


if _request := os.environ.pop("_SHMPOOL_PRELOAD", None):
    _preload(_request)
