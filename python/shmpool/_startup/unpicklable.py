"""Saying which part of a dataset could not be pickled."""

import types
from typing import Any

from .._diagnostics import parts

_NAMES = {"init_fn": "worker_init_fn"}  # as the user knows it


def explain(error: Exception, part: object, arguments: dict[str, Any]) -> None:
    """Add to the text of an error that was raised while `part` was being pickled."""
    walk = parts.walk({_NAMES.get(name, name): value for name, value in arguments.items()})
    # It may also be the class of an object.
    found = next((each for each in walk if each[1] is part or type(each[1]) is part), None)
    if found is None:
        where = f"{_describe(part)} that a __getstate__ or a __reduce__ returned"
    else:
        part, where = found[1], f"{parts.spell(found[0])}, {_describe(found[1])}"
    words = (
        f"shmpool: the loader could not pickle {where}. Its workers need a pickle, because they"
        " start by spawn or by forkserver, which is the default since Python 3.14."
        f" {_remedy(part)} Or pass multiprocessing_context='fork' to the loader."
    )
    if len(error.args) == 1 and type(error.args[0]) is str and str(error) == error.args[0]:
        error.args = (f"{error}\n{words}",)
    elif not error.args:
        error.args = (words,)
    else:
        vars(error).setdefault("__notes__", []).append(words)


def _describe(part: object) -> str:
    if isinstance(part, types.FunctionType):
        code = part.__code__
        return f"the function {part.__qualname__} ({code.co_filename}, line {code.co_firstlineno})"
    if isinstance(part, type):
        return f"the class {part.__qualname__}"
    return f"an object of type {type(part).__qualname__}"


def _remedy(part: object) -> str:
    if isinstance(part, types.FunctionType):
        return "Use a function from the top level of a module, or a functools.partial of one."
    if "<locals>" in (part if isinstance(part, type) else type(part)).__qualname__:
        return "Define its class at the top level of a module."
    return "Leave it out in __getstate__, and make it in each worker, as in a worker_init_fn."
