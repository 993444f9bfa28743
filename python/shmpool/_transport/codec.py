"""Pickling that leaves the bytes of tensors and large arrays in the pool.

Which views overlap is known only once the whole batch has been seen. So the pickle names each
view by number, and a table beside it says where that view went.
"""

import io
import pickle
import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from .. import _blocks, _core, _pool
from .._torch import tensors
from . import arrays, spans

_LARGE_BODY = 1 << 10

_incoming = threading.local()


def pack(pool: _core.Pool, batch: object) -> tuple[bytes, bytes]:
    """Return a handle that holds the batch's blocks, and its body unless that is in a block too."""
    stream = io.BytesIO()
    packer = _Packer(stream, pool)
    packer.dump(batch)
    blocks = packer.blocks
    second_lane = list(map(tensors.reduce_storage, spans.place(pool, packer.views, blocks)))
    table = [(view.source, view.start - view.base, view.form) for view in packer.views]
    body = pickle.dumps((table, second_lane, stream.getvalue()))
    if len(body) > _LARGE_BODY:
        blocks.append(_pool.allocate(pool, len(body)))
        memoryview(blocks[-1])[:] = body
        body = b""
    return pool.send(blocks), body


def unpack(blocks: list[_core.Block], body: bytes) -> tuple[Any, int]:
    """Return the batch, and how many bytes of the pool its tensors and arrays took."""
    _blocks.release_now_and_then()
    table, second_lane, pickled = pickle.loads(body or blocks.pop())
    storages = {-n: rebuild(*args) for n, (rebuild, args) in enumerate(second_lane, start=1)}
    views: list[object] = []
    for source, start, form in table:
        storage = storages.get(source)
        if storage is None:
            storage = storages[source] = tensors.storage_on(blocks[source])
        views.append(storage if form is None else tensors.view_of(storage, start, form))
    size = sum(map(len, blocks))
    outer = getattr(_incoming, "parts", None)  # unpickling may run a loader of its own
    _incoming.parts = views, blocks
    try:
        return pickle.loads(pickled), size
    finally:
        _incoming.parts = outer


class _Packer(ForkingPickler):
    def __init__(self, stream: io.BytesIO, pool: _core.Pool) -> None:
        super().__init__(stream)
        self.pool = pool
        self.blocks: list[_core.Block] = []
        self.views: list[spans.View] = []

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is torch.Tensor and tensors.is_plain(obj):
            return self._reduce_view(spans.tensor_view(obj))
        if isinstance(obj, torch.Tensor):
            return tensors.reduce_to_plain(obj, has_reducer=kind in self.dispatch_table)
        if kind is torch.UntypedStorage and obj.device.type == "cpu":
            return self._reduce_view(spans.View(obj, 0, obj.nbytes(), obj.nbytes(), None))
        if kind is np.ndarray and arrays.is_large_and_plain(obj):
            block, form = arrays.store(self.pool, obj)
            self.blocks.append(block)
            return _array, (len(self.blocks) - 1, form)
        return NotImplemented

    def _reduce_view(self, view: spans.View) -> tuple[Any, ...]:
        if view.used == 0:
            return _nothing, (view.form,)
        self.views.append(view)
        return _view, (len(self.views) - 1,)


def _nothing(form: tensors.Form | None) -> object:
    storage = torch.UntypedStorage(device="cpu")
    return storage if form is None else tensors.view_of(storage, 0, form)


def _view(number: int) -> object:
    return _incoming.parts[0][number]


def _array(number: int, form: arrays.Form) -> object:
    return arrays.load(_incoming.parts[1][number], form)
