"""The one thing most worth changing about a loader, if its figures show one."""

import math
import os
import pickle
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from .._errors import amount, ignoring
from .figures import Figures

LARGE_PICKLE = 256 << 10  # bytes a batch
_FEWEST_BATCHES = 10


def for_epoch(figures: Figures) -> str | None:
    running = figures.seconds - figures.startup
    if figures.batches < _FEWEST_BATCHES or running <= 0:
        return None
    busy = figures.dataset + figures.collate + figures.sending
    if figures.waited < 0.05 * running:
        needed = max(1, math.ceil(1.5 * busy / figures.seconds))
        if 2 * needed > figures.workers:
            return None
        return (
            f"use fewer workers, to save their memory. The loop hardly waited, and"
            f" num_workers={needed} would keep up."
        )
    if figures.waited < 0.2 * running:
        return None
    if figures.held_back > 0.25 * running:
        return "raise max_size or the memory limit. Workers waited for room in the pool."
    return (
        _about_pickling(figures, busy) or _about_a_laggard(figures) or _about_cores(figures, busy)
    )


def heaviest_pickled_type(batch: object) -> str | None:
    sizes: Counter[str] = Counter()
    for leaf in _leaves(batch):
        kind = type(leaf)
        with ignoring(Exception):
            name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            sizes[name] += len(pickle.dumps(leaf))
    return max(sizes, key=sizes.__getitem__, default=None)


def _leaves(item: object, depth: int = 8) -> Iterator[object]:
    if isinstance(item, Mapping | list | tuple) and depth > 0:
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _leaves(part, depth - 1)
    elif isinstance(item, np.ndarray):
        yield from _leaves(item.tolist(), depth - 1) if item.dtype.hasobject else ()
    elif not isinstance(item, torch.Tensor):
        yield item


def _about_pickling(figures: Figures, busy: float) -> str | None:
    each = figures.pickled_bytes / figures.batches
    if each < LARGE_PICKLE or figures.sending < 0.25 * busy:
        return None
    kind = ", ".join(name for name, _ in figures.pickled_types.most_common(1)) or "small arrays"
    return (
        f"return tensors or large numpy arrays in place of {kind}. {amount(each)} of each batch is"
        " pickled, which costs several times as much."
    )


def _about_a_laggard(figures: Figures) -> str | None:
    paces = {
        worker: figures.busy_ns_by_worker[worker] / count / 1e6
        for worker, count in figures.batches_by_worker.items()
    }
    if len(paces) < 2:
        return None
    slowest = max(paces, key=paces.__getitem__)
    usual = statistics.median(pace for worker, pace in paces.items() if worker != slowest)
    if paces[slowest] < 2 * usual or figures.busy_ns_by_worker[slowest] < 0.5e9 * figures.seconds:
        return None
    return (
        f"worker {slowest} lags, at {paces[slowest]:.0f} ms a batch where the others take"
        f" {usual:.0f} ms. Look at the samples or the shard that it gets, or set in_order=False."
    )


def _about_cores(figures: Figures, busy: float) -> str | None:
    cores = len(os.sched_getaffinity(0))
    used = (figures.user_cpu + figures.system_cpu + figures.trainer_cpu) / figures.seconds
    if used > 0.8 * cores:
        if figures.workers <= 2 * cores:
            return None
        return f"use fewer workers. {figures.workers} of them take turns on {cores} busy cores."
    if busy < 0.6 * figures.workers * (figures.seconds - figures.startup):
        return None
    return (
        f"use more workers. Every worker was busy, and the job used only {used:.1f} of {cores}"
        " cores."
    )
