"""Which bytes of a batch's tensors are sent, and by which lane."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import _core, _pool
from .._torch import tensors

_ALIGNMENT = 64
# From here on, copying a span that is mostly gaps costs more than passing a descriptor.
_LARGE_SPAN = 4 << 20


class View(NamedTuple):
    """Bytes `start` to `end` of a storage, of which `used` are seen."""

    start: int
    end: int
    number: int
    used: int
    storage: torch.UntypedStorage


class Place(NamedTuple):
    """Where a view went: a block, or a storage for the second lane, and its start in bytes there."""

    source: int | torch.UntypedStorage
    start: int


def tensor_view(tensor: torch.Tensor, number: int) -> View:
    itemsize, used = tensor.itemsize, tensor.nbytes
    start = int(tensor.storage_offset()) * itemsize
    if tensor.is_contiguous():
        return View(start, start + used, number, used, tensor.untyped_storage())
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return View(start, start + (last + 1) * itemsize, number, used, tensor.untyped_storage())


def place(pool: _core.Pool, views: Sequence[View], blocks: list[_core.Block]) -> dict[int, Place]:
    """Find a place for each view, by its number, adding to `blocks`."""
    by_storage: dict[int, list[View]] = defaultdict(list)
    for view in views:
        by_storage[id(view.storage)].append(view)
    places = {}
    for group in by_storage.values():
        storage = group[0].storage
        block = tensors.block_of(storage)
        if block is not None and pool.can_send(block):
            places.update({view.number: Place(len(blocks), view.start) for view in group})
            blocks.append(block)
            continue
        spans = _overlapping(group)
        if tensors.second_lane_kind(storage) or any(map(_mostly_gaps, spans)):
            places.update({view.number: Place(storage, view.start) for view in group})
            continue
        for end, span in spans:
            start = span[0].start - span[0].start % _ALIGNMENT
            for view in span:
                places[view.number] = Place(len(blocks), view.start - start)
            blocks.append(_copy(pool, storage, start, end))
    return places


def _overlapping(group: list[View]) -> list[tuple[int, list[View]]]:
    """Split the views of one storage into runs that overlap, each with its end."""
    spans: list[tuple[int, list[View]]] = []
    for view in sorted(group):
        if spans and view.start < spans[-1][0]:
            end, span = spans[-1]
            span.append(view)
            spans[-1] = max(end, view.end), span
        else:
            spans.append((view.end, [view]))
    return spans


def _mostly_gaps(run: tuple[int, list[View]]) -> bool:
    end, span = run
    size = end - span[0].start
    return size >= _LARGE_SPAN and 4 * sum(view.used for view in span) < size


def _copy(pool: _core.Pool, storage: torch.UntypedStorage, start: int, end: int) -> _core.Block:
    address = storage.data_ptr()
    if end > storage.nbytes() or not address:
        raise RuntimeError(
            f"shmpool could not send a tensor that reaches to byte {end} of a storage with"
            f" {storage.nbytes() if address else 0} bytes. Was the storage resized or freed?"
        )
    try:
        return pool.copy(address + start, end - start)
    except _core.Shortage as shortage:
        raise _pool.refusal(pool, shortage, end - start) from None
