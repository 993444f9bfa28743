"""Naming a dataset's largest lists and dicts, for the warnings about memory."""

import itertools
from typing import Any

from .. import parts

_FEWEST_ITEMS = 10_000
_MOST_NAMED = 3
_MOST_VISITED = 20_000
_MOST_OPENED = 64  # items of a small list or dict, such as a ConcatDataset's parts
_CURES: dict[Any, str] = {dict: "SharedDict", list: "SharedList", tuple: "SharedList"}


def describe(dataset: object) -> str:
    """A sentence that names the largest containers and their cures, or nothing."""
    walk = parts.walk({"dataset": dataset}, _MOST_OPENED, lambda value: not _if_large(value))
    nearest = itertools.islice(walk, _MOST_VISITED)
    found = [(*large, path) for path, value in nearest if (large := _if_large(value))]
    found.sort(key=lambda each: -each[0])
    named = "; ".join(
        f"`{parts.spell(path)}`, a {kind.__name__} of {count:,} items: use `shmpool.{_CURES[kind]}`"
        for count, kind, path in found[:_MOST_NAMED]
    )
    return named and f"The dataset's largest containers: {named}."


def _if_large(value: object) -> tuple[int, type] | None:
    for kind in _CURES:
        if issubclass(type(value), kind) and (count := kind.__len__(value)) >= _FEWEST_ITEMS:
            return count, kind
    return None
