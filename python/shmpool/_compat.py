"""Finding the private names of torch and multiprocessing that shmpool relies on.

A name is written ``module:attribute.attribute``. One that exists only on instances, or as an
argument, is written ``module:Owner#name``, and is looked for in the owner's code.
"""

import functools
import importlib
import inspect
from typing import Any

import torch

# Before torch 2.12, a storage cannot be given other memory while its tensors stay as they are.
MOVES_IN_PLACE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
# A tensor can still be given another storage, where torch can tell that it is the only user.
MOVES_ONLY_IF_UNSEEN = not MOVES_IN_PLACE and hasattr(torch._C, "_storage_Use_Count")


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


def misfit(name: str) -> RuntimeError:
    return RuntimeError(
        f"shmpool cannot work with torch {torch.__version__}: it needs"
        f" {name.replace(':', '.').replace('#', '.')}, which is missing. Upgrade torch-shmpool, or"
        " use releases of torch and Python that it is tested with."
    )


def _names_in(owner: Any) -> set[str]:
    functions = vars(owner).values() if inspect.isclass(owner) else [owner]
    codes = [inspect.unwrap(each).__code__ for each in functions if inspect.isfunction(each)]
    return {name for code in codes for name in code.co_names + code.co_varnames}
