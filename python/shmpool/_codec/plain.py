"""Which objects are plain, which means that pickling them runs none of the program's code.

Only a plain object may be pickled at another time or another number of times than on stock,
since nothing can tell.
"""

import copyreg
import types

from .buffers import REGISTERED

# What pickling an object, or dropping it, may call.
_HOOKS = (
    *("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__"),
    *("__getattribute__", "__getattr__", "__class__", "__dict__", "__torch_function__", "__del__"),
)
_CONTAINER_HOOKS = ("__iter__", "items")
_CONTAINERS = {"list", "dict", "set", "frozenset", "deque"}
_LIBRARIES = {
    *("builtins", "collections", "copyreg", "dataclasses", "enum", "numpy", "pathlib", "re"),
    *("types", "torch._C", "torch._tensor", "torch.storage", "torch.serialization"),
    *("torch.nn.parameter", "torch.nn.modules.module", "torch.multiprocessing.reductions"),
}
# Their own classes are plain. A subclass is not, since their hooks may call its methods.
_TABLE_LIBRARIES = {"pandas", "pyarrow"}


def is_plain_class(kind: type) -> bool:
    """Whether an instance is plain, if all that it refers to is. It is not cached."""
    reducer = REGISTERED.get(kind) or copyreg.dispatch_table.get(kind)
    return not (is_programs_code(reducer) if reducer else has_programs_hooks(kind))


def has_programs_hooks(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    # A compiled function, such as those that rebuild a frame, is pickled by its name.
    if package in _TABLE_LIBRARIES or kind.__name__ == "cython_function_or_method":
        return False
    is_container = any(base.__name__ in _CONTAINERS for base in kind.__mro__)
    hooks = _hooks_of(kind, _HOOKS + _CONTAINER_HOOKS * is_container)
    hooks += _hooks_of(type(kind), ("__getattribute__", "__getattr__"))
    return any(map(is_programs_code, hooks))


def is_programs_code(function: object) -> bool:
    if isinstance(function, types.GetSetDescriptorType):  # the usual __dict__ or __class__
        return False
    function = getattr(function, "__func__", function)
    module = str(getattr(getattr(function, "__objclass__", function), "__module__", ""))
    return module != "torch" and _LIBRARIES.isdisjoint((module, module.partition(".")[0]))


def _hooks_of(kind: type, names: tuple[str, ...]) -> list[object]:
    return [vars(base)[name] for base in kind.__mro__ for name in names if name in vars(base)]
