"""Which bytes of a batch's tensors are sent, and by which lane."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence

import torch

from .. import _blocks, _core, _pool
from .._torch import spare, tensors

_ALIGNMENT = 64
# From here on, copying a span that is mostly gaps costs more than passing a descriptor.
_LARGE_SPAN = 4 << 20


@dataclasses.dataclass(slots=True)
class View:
    """Bytes `start` to `end` of a storage, of which `used` are seen."""

    storage: torch.UntypedStorage
    start: int
    end: int
    used: int
    form: tensors.Form | None  # None if it is the storage itself
    # Set by place(): a block's position, or below zero a second-lane storage's; and its first byte.
    source: int = 0
    base: int = 0


def tensor_view(tensor: torch.Tensor) -> View:
    dtype, shape, stride = form = tensor.dtype, tuple(tensor.shape), tensor.stride()
    start = int(tensor.storage_offset()) * dtype.itemsize
    size = used = tensor.nbytes
    if not tensor.is_contiguous():
        last = sum((n - 1) * step for n, step in zip(shape, stride, strict=True))
        size = (last + 1) * dtype.itemsize
    return View(tensor.untyped_storage(), start, start + size, used, form)


def place(
    pool: _core.Pool, views: Iterable[View], blocks: list[_core.Block]
) -> list[torch.UntypedStorage]:
    """Give each view a source, adding to `blocks`. Return the storages for the second lane."""
    spare.drop()
    _blocks.release_now_and_then()
    by_storage: dict[int, list[View]] = {}
    for view in views:
        by_storage.setdefault(id(view.storage), []).append(view)
    second_lane, uncopied = [], set()
    for group in by_storage.values():
        storage = group[0].storage
        block = tensors.block_of(storage)
        # Two storages are on one block if the second was made from a numpy view of the first.
        if block is not None and pool.can_send(block) and block not in uncopied:
            uncopied.add(block)
            _assign(group, len(blocks), 0)
            blocks.append(block)
        elif tensors.second_lane_kind(storage) or not (spans := _spans_to_copy(group)):
            second_lane.append(storage)
            _assign(group, -len(second_lane), 0)
        else:
            for start, end, span in spans:
                base = start - start % _ALIGNMENT
                _assign(span, len(blocks), base)
                blocks.append(_copy(pool, storage, base, end))
    return second_lane


def _assign(views: Sequence[View], source: int, base: int) -> None:
    for view in views:
        view.source, view.base = source, base


def _spans_to_copy(group: list[View]) -> list[tuple[int, int, list[View]]]:
    """Split one storage's views into runs that overlap. None, if a large one is mostly gaps."""
    spans: list[tuple[int, int, list[View]]] = []
    group.sort(key=_START)
    for view in group:
        if spans and view.start < spans[-1][1]:
            start, end, span = spans[-1]
            span.append(view)
            spans[-1] = start, max(end, view.end), span
        else:
            spans.append((view.start, view.end, [view]))
    for start, end, span in spans:
        if end - start >= _LARGE_SPAN and end - start > 4 * sum(view.used for view in span):
            return []
    return spans


_START = operator.attrgetter("start")


def _copy(pool: _core.Pool, storage: torch.UntypedStorage, start: int, end: int) -> _core.Block:
    address = storage.data_ptr()
    if end > storage.nbytes() or not address:
        raise RuntimeError(
            f"shmpool could not send a tensor that reaches to byte {end} of a storage with"
            f" {storage.nbytes() if address else 0} bytes. Was the storage resized or freed?"
        )
    if end - start >= spare.SMALLEST:
        spare.keep(address)
    try:
        return pool.copy(address + start, end - start)
    except _core.Shortage as shortage:
        raise _pool.refusal(pool, shortage, end - start) from None
