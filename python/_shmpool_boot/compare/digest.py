"""The digest of a batch, place by place. It calls none of the program's pickling hooks."""

import collections
import contextlib
import ctypes
import hashlib
import types
from typing import Any

import numpy as np
import torch

Parts = list[tuple[str, Any]]  # each with its step in a path, or with "" if it gets no place

_DEEPEST_SETS = 3
_SCALARS: dict[type, Any] = {
    int: lambda value: int.__format__(value, "x"),
    float: float.hex,
    complex: complex.__repr__,
    str: str.__repr__,
}
_CONSTANTS = (bool, type(None), type(...), torch.dtype, torch.device, torch.layout)
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)
_SEQUENCES = (list, tuple, collections.deque)
_HOOKS = {"__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__"}
# The reducers of these packages have no side effects, and reach state that is in no attribute.
_PURE_REDUCERS = {"builtins", "array", "datetime", "decimal", "fractions", "pathlib", "uuid"}
_PURE_REDUCERS |= {"numpy", "pandas", "pyarrow", "PIL"}


def digest(batch: object, most_places: int = 1024) -> tuple[dict[str, str], list[str]]:
    """Return a description and a hash for each place, and the types that could not be read."""
    unread: set[str] = set()
    with torch._C.DisableTorchFunction():
        return _Walk(collections.ChainMap(), unread).places(batch, most_places), sorted(unread)


class _Walk:
    def __init__(self, seen: "collections.ChainMap[int, tuple[int, Any]]", unread: set[str]):
        self._seen = seen  # it keeps each object alive, so that no other can take its id
        self._unread = unread

    def places(self, root: object, most: int) -> dict[str, str]:
        """A container with more parts than its share of the places is hashed as one place."""
        found: dict[str, tuple[str, Any]] = {}
        pending = [("", root, most)]
        while pending:
            place, value, share = pending.pop()
            try:
                words, data, parts = self._open(value)
            except Exception:  # an object that resists must not fail the program
                self._unread.add(type(value).__qualname__)
                words, data, parts = type(value).__qualname__, b"", []
            if place not in found:
                found[place] = words, hashlib.sha256()
            found[place][1].update(f"{words}:{len(data)}:{len(parts)}:".encode())
            found[place][1].update(data)
            share //= max(1, sum(bool(step) for step, _ in parts))
            pending += [(place + step if share else place, v, share) for step, v in parts[::-1]]
        return {place: f"{words} {h.hexdigest()[:16]}" for place, (words, h) in found.items()}

    def _open(self, value: Any) -> tuple[str, Any, Parts]:
        """Return a description of the value, its own bytes, and the values in it."""
        kind, name = type(value), type(value).__qualname__
        if kind in _SCALARS:
            return name, _SCALARS[kind](value).encode(), []
        if kind in _CONSTANTS or issubclass(kind, np.dtype):
            return name, str(value).encode(), []
        if kind in (bytes, bytearray, memoryview):
            return name, bytes(value), []
        if issubclass(kind, _NAMED):
            return name, f"{value.__module__}.{value.__qualname__}".encode(), []
        if issubclass(kind, np.generic):
            return _open_array(name, np.asarray(value))
        if kind is not tuple:  # a cycle always passes through something else
            if id(value) in self._seen:
                return f"{name}, again", b"%d" % self._seen[id(value)][0], []
            self._seen[id(value)] = len(self._seen.maps[0]), value
        if (opened := self._open_container(name, value)) is not None:
            return opened[0], opened[1], opened[2] + _attributes(value)
        if _has_pure_reducer(kind):
            return name, b"", [("", _reduced(value))]
        if _has_hidden_state(kind):
            self._unread.add(name)
        return name, b"", _attributes(value)

    def _open_container(self, name: str, value: Any) -> tuple[str, Any, Parts] | None:
        """It uses the methods of the base class, since a subclass's are the program's code."""
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return _open_tensor(name, value)
        if issubclass(kind, torch.UntypedStorage):
            as_bytes = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)
            return _open_tensor(name, as_bytes)
        if issubclass(kind, np.ndarray):
            return _open_array(name, np.asarray(value))
        if issubclass(kind, dict):
            items = list(dict.items(value))
            parts = [(_step(key, number), item) for number, (key, item) in enumerate(items)]
            return f"{name} of {len(items)}", b"", [("", key) for key, _ in items] + parts
        for base in kind.__mro__:
            if base in _SEQUENCES:
                parts = [(f"[{number}]", item) for number, item in enumerate(base.__iter__(value))]
                return f"{name} of {len(parts)}", b"", parts
            if base in (set, frozenset):
                members = sorted(map(self._member, base.__iter__(value)))
                return f"{name} of {len(members)}", "".join(members).encode(), []
            if base in _SCALARS:
                return name, _SCALARS[base](value).encode(), []
        return None

    def _member(self, value: object) -> str:
        """A set has no order, so what one member refers to must not count as seen for the next."""
        if len(self._seen.maps) > _DEEPEST_SETS:
            self._unread.add("deeply nested set")
            return ""
        return str(_Walk(self._seen.new_child(), self._unread).places(value, 1))


def _open_tensor(name: str, tensor: torch.Tensor) -> tuple[str, Any, Parts]:
    if tensor.is_nested:
        return f"nested {name}", b"", [("", part) for part in tensor.unbind()]
    words = f"{name} {tensor.dtype} {tuple(tensor.shape)}".replace("torch.", "")
    if not tensor.is_cpu:
        words += f" on {tensor.device.type}"
    words += " with requires_grad" * tensor.requires_grad
    if tensor.is_meta or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return words, b"", []  # a subclass that wraps tensors has them among its attributes
    tensor = torch.Tensor.detach(tensor)
    if tensor.is_quantized:
        return words, b"", [("", tensor.dequantize())]
    if tensor.layout is not torch.strided:
        entries = tensor.to_sparse()
        return f"{words} {tensor.layout}", b"", [("", entries._indices()), ("", entries._values())]
    dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    # Tensor.numpy would forbid the program to resize the storage afterwards.
    data: Any = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    data.owner = dense
    return words + _arrangement(tensor.shape, tensor.stride(), 1), data, []


def _open_array(name: str, array: Any) -> tuple[str, Any, Parts]:
    words = f"{name} {array.dtype} {array.shape}"
    if array.dtype.names:  # field by field, because the padding between fields is undefined
        return words, b"", [(_step(field, 0), array[field]) for field in array.dtype.names]
    if array.dtype.hasobject:
        return words, b"", [("", item) for item in array.ravel().tolist()]
    return words + _arrangement(array.shape, array.strides, array.itemsize), array.tobytes(), []


def _arrangement(shape: tuple[int, ...], strides: tuple[int, ...], packed: int) -> str:
    """What decides whether `contiguous` or `reshape` copies, which the size of a gap does not."""
    dimensions = [number for number, size in enumerate(shape) if size > 1 and all(shape)]
    found: list[int | str] = []
    for number in sorted(dimensions, key=lambda number: (abs(strides[number]), -number)):
        found += [number] if strides[number] == packed else ["gap", number]
        packed = strides[number] * shape[number]
    return "" if found == dimensions[::-1] else f" with dimensions in memory as {found[::-1]}"


def _attributes(value: object) -> Parts:
    found = {}
    for slot in _slots(type(value)):
        with contextlib.suppress(AttributeError):
            found[slot.__name__] = slot.__get__(value)
    if type(value).__dictoffset__:
        found.update(object.__getattribute__(value, "__dict__"))
    return [("", name) for name in found] + [(f".{name}", each) for name, each in found.items()]


def _slots(kind: type) -> list[types.MemberDescriptorType]:
    members = [each for c in kind.__mro__ if "__slots__" in vars(c) for each in vars(c).values()]
    return [each for each in members if type(each) is types.MemberDescriptorType]


def _has_pure_reducer(kind: type) -> bool:
    owners = [base for base in kind.__mro__[:-1] if not _HOOKS.isdisjoint(vars(base))]
    return bool(owners) and {base.__module__.partition(".")[0] for base in owners} <= _PURE_REDUCERS


def _reduced(value: object) -> object:
    """The function that would rebuild the value is left out, since the type has been noted."""
    parts = value.__reduce_ex__(4)
    return parts if isinstance(parts, str) else (*parts[1:3], *(list(p or ()) for p in parts[3:5]))


def _has_hidden_state(kind: type) -> bool:
    """A class that is written in C makes its instances larger than their attributes need."""
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    needed = object.__basicsize__ + pointers * ctypes.sizeof(ctypes.c_void_p)
    return kind.__basicsize__ > needed or kind.__itemsize__ > 0


def _step(key: Any, number: int) -> str:
    if issubclass(type(key), str):  # MONAI's keys are members of an enum
        return f'["{str.__str__(key)}"]'
    return f"[{key}]" if type(key) is int else f"[key {number}]"
