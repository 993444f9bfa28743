"""Naming a dataset's largest containers, for what is said about memory."""

import itertools

from ..._base.errors import amount
from .. import parts
from . import sizes

_LEAST_BYTES = 16 << 20  # of them all
_MOST_NAMED = 3
_MOST_VISITED = 20_000
_MOST_SAMPLED = 200


def find(dataset: object) -> list[tuple[int, str]]:
    """The size and the path of each, the largest first. Nothing, if all together are small."""
    walk = parts.walk({"dataset": dataset}, lambda value: 8 if _is_long(value) else None)
    long: dict[int, tuple[parts.Path, object]] = {}
    for path, value in itertools.islice(walk, _MOST_VISITED):
        if _is_long(value) and len(long) < _MOST_SAMPLED:
            long.setdefault(id(value), (path, value))
    found = [(sizes.sample(value).size, parts.spell(path)) for path, value in long.values()]
    return sorted(found, reverse=True) if sum(size for size, _ in found) >= _LEAST_BYTES else []


def describe(found: list[tuple[int, str]]) -> str:
    largest = [each for each in found[:_MOST_NAMED] if 20 * each[0] >= found[0][0]]
    named = ", ".join(f"`{path}` (about {amount(size)})" for size, path in largest)
    return (
        f"Each worker comes to hold a copy of the dataset's Python objects, above all of {named}."
        " To keep one copy, call shmpool.share(dataset), or set SHMPOOL_SHARE=1."
    )


def _is_long(value: object) -> bool:
    return sizes.length(value) >= sizes.FEWEST_ITEMS
