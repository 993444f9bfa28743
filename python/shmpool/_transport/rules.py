"""How the codec treats each type. Tensors and arrays are plug-ins, imported when first met."""

import atexit
import copyreg
import functools
import importlib
import pickle
import types
from typing import Any

from .. import _core
from .views import REGISTERED, TOKEN, same

_PLUG_INS = {"torch": ".._torch.tensors", "numpy": ".arrays"}  # by the package of a base class
# What pickling an object, or dropping it, may call.
_HOOKS = (
    *("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__"),
    *("__getattribute__", "__getattr__", "__iter__", "items", "__del__"),
)
_HARMLESS = ("builtins", "collections", "copyreg", "enum", "numpy", "pathlib", "re", "torch")


def make_rules(least_value: int, for_batch: bool = False) -> _core.Rules:
    tables = REGISTERED, copyreg.dispatch_table
    return _core.Rules(_make_pickler, _way_of, *tables, TOKEN, same, least_value, for_batch)


def is_users_code(function: object) -> bool:
    """Whether it might change or free a buffer that has been pickled, and not yet been read."""
    return _package_of(getattr(function, "__objclass__", function)) not in _HARMLESS


class _Pickler(pickle.Pickler):
    __slots__ = ("reducer_override",)


def _make_pickler(write: Any, reduce: Any, is_in_band: Any) -> _Pickler:
    pickler = _Pickler(types.SimpleNamespace(write=write), 5, buffer_callback=is_in_band)
    pickler.reducer_override = reduce  # type: ignore[method-assign]
    return pickler


@functools.lru_cache(4096)
def _way_of(kind: type) -> tuple[Any, bool, int | None]:
    """csrc/bindings/packer.h says what the three are."""
    if kind is _core.Block:
        return _reduce_block, False, None
    hooks = [vars(base)[name] for base in kind.__mro__ for name in _HOOKS if name in vars(base)]
    is_users = any(map(is_users_code, hooks))
    for package in _PLUG_INS.keys() & map(_package_of, kind.__mro__):
        if plug_in := importlib.import_module(_PLUG_INS[package], __package__).plug_in_for(kind):
            return plug_in, is_users, pickle.DEFAULT_PROTOCOL if package == "numpy" else None
    return None, is_users, None


# It refers to the program's classes, and so to its globals, which must be finalized in good time.
atexit.register(_way_of.cache_clear)


def _package_of(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _reduce_block(packer: _core.Packer, block: _core.Block) -> Any:
    packer.add_block(block)
    return same, (TOKEN,)
