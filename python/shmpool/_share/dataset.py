"""`share`, which builds every stand-in before it places any, so that a failure changes nothing."""

import collections
import ctypes
import gc
import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from .._base import log, sealed_files, shortages
from .._base.errors import OutOfSharedMemoryError, amount
from .._base.runtime import runtime
from .._diagnostics import parts
from .._diagnostics.memory import sizes
from . import search, stand_ins
from .store import Builder, Place, Store, Unfit

T = TypeVar("T")

_ROOT = "dataset"
_MOST_LISTED = 5  # of containers whose paths differ only in their keys


class _Outcome(NamedTuple):
    """What became of one container, for the log."""

    path: str
    shape: str  # the path without its keys
    length: int
    size: int
    reason: str  # why it was left
    original: list[object]  # if it was replaced


def share(dataset: T, skip: Iterable[str] = ()) -> T:
    """Give all the processes that read a dataset one copy of its large lists, tuples and dicts.

    They are found at any depth, and replaced by read-only containers in shared memory. Each read of
    one returns a new copy of the item. The dataset is changed in place, and returned. If it is
    itself a list, a tuple or a dict, the replacement is returned. ``SHMPOOL_LOG=1`` lists what was
    shared, and what was left and why.

    Args:
        dataset: Any object.
        skip: Parts to leave as they are, each as the end of its path, such as ``"coco.anns"``.

    Raises:
        OutOfSharedMemoryError: The copy does not fit. The dataset is as it was.
        ValueError: The dataset has no part of a name in ``skip``.
    """
    names = [skip] if isinstance(skip, str) else list(skip or ())
    if not all(isinstance(name, str) for name in names):
        raise TypeError('shmpool.share takes names in skip, such as skip=["coco.anns"].')
    roots: dict[str, Any] = {_ROOT: dataset}
    outcomes, stored = _replace_containers(roots, names)
    if runtime.wants_log():
        gc.collect()  # garbage must not count as holding an original
        _report(outcomes, stored)
    del outcomes
    if stored:
        give_memory_back()
    return roots[_ROOT]  # type: ignore[no-any-return]


def give_memory_back() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _replace_containers(roots: dict[str, Any], skip: list[str]) -> tuple[list[_Outcome], int]:
    """Returns the size of the file too. All that the search refers to goes with this frame."""
    searched = search.Search(roots, skip)
    fit = [each for each in searched.found if not each.reason]
    store, places = _write(fit) if fit else (None, [])
    replacements = []
    for found, place in places:
        assert store is not None
        name = parts.spell(found.paths[0]).removeprefix(_ROOT).removeprefix(".")
        factory = getattr(found.container, "default_factory", None)
        made = stand_ins.make(type(found.container), store, place, name, factory)
        replacements.append((found.container, made))
    searched.replace(replacements)
    outcomes = [
        _Outcome(
            parts.spell(each.paths[0]),
            parts.spell(each.paths[0], with_keys=False),
            sizes.length(each.container),
            each.sample.size,
            each.reason,
            [] if each.reason else [each.container],
        )
        for each in searched.found
    ]
    return outcomes, len(store.data) if store and places else 0


def _write(fit: list[search.Found]) -> tuple[Store, list[tuple[search.Found, Place]]]:
    writer, places = sealed_files.Writer(sealed_files.create("shmpool-share")), []
    try:
        with writer:
            builder = Builder(writer)
            # Lists of items come last, so that they can refer to the records of the others.
            for found in sorted(fit, key=lambda each: type(each.sample.items[0]) in (list, tuple)):
                try:
                    places.append((found, builder.add(found.container, found.sample)))
                except Unfit as unfit:
                    found.reason = str(unfit)
    except OutOfSharedMemoryError as shortage:
        whole = amount(sum(each.sample.size for each in fit))
        action = f"share about {whole} of a dataset's objects, whose copy had grown to {{}}"
        raise shortages.reworded(shortage, action, writer.size) from None
    return Store(writer.file, populate=True), places


def _report(outcomes: list[_Outcome], stored: int) -> None:
    alike = collections.defaultdict(list)
    unheld = _references_to([object()])
    counts = collections.Counter(each.shape for each in outcomes)
    for each in outcomes:
        is_held = bool(each.original) and _references_to(each.original) > unheld
        shape = each.shape if counts[each.shape] > _MOST_LISTED else each.path
        alike[shape, each.reason, is_held].append(each)
    for (shape, reason, is_held), group in alike.items():
        name = group[0].path if len(group) == 1 else f"{len(group):,} containers at {shape}"
        items, size = sum(each.length for each in group), sum(each.size for each in group)
        what = f"{name} ({items:,} items, about {amount(size)})"
        if reason:
            log.info(f"share left {what}: {reason}")
        else:
            held = "; the program still holds the original, and a change to that will not show"
            log.info(f"share replaced {what}{held * is_held}")
    log.info(f"share stored {amount(stored)}" if stored else "share found nothing to replace")


def _references_to(holder: list[object]) -> int:
    return sys.getrefcount(holder[0])


class _Shared(NamedTuple):
    version: tuple[int, ...]
    replacement: Any  # None if the dataset was changed in place


def share_for_loader(loader: object, dataset: Any) -> Any:
    """What a loader's workers are to read under ``SHMPOOL_SHARE``.

    A dataset that is itself a container stays with the program, and is shared anew if its items
    have been added to, replaced or moved since the epoch before.
    """
    version: tuple[int, ...] = (id(dataset),)
    if type(dataset) in stand_ins.STAND_INS:
        version += (hash(tuple(map(id, sizes.values(dataset)))),)
    with runtime.lock:
        known = _by_loader.get(loader)
        if known is None or known.version != version:
            shared = share(dataset)
            known = _by_loader[loader] = _Shared(version, None if shared is dataset else shared)
    return dataset if known.replacement is None else known.replacement


_by_loader = weakref.WeakKeyDictionary[object, _Shared]()
