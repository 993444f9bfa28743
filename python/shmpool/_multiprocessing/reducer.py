"""A program's own ``context.reducer``.

Each module of multiprocessing takes the reducer that is set when it is first imported. shmpool
imports some of them sooner than the program would, so those must be given the new one.
"""

import sys
from typing import Any

from .._base.patching import Function, patch
from .._base.runtime import runtime


@patch("reducer", "multiprocessing.context:BaseContext.reducer")
def patch_reducer(self: Any, reduction: Any, *, original: Function) -> None:
    """Passes a new reducer on to the modules that shmpool has imported ahead of the program."""
    original(self, reduction)
    for name in sys.modules.keys() - runtime.modules_before:
        names = vars(sys.modules[name]) if name.startswith("multiprocessing.") else {}
        if "reduction" in names:
            names["reduction"] = reduction
        if "_ForkingPickler" in names:
            names["_ForkingPickler"] = reduction.ForkingPickler
