"""Finding a dataset's large containers, and the reasons to leave one as it is."""

import collections
import dataclasses
import logging
import statistics
from typing import Any

from torch.utils.data import Dataset

from .._diagnostics import parts
from .._diagnostics.memory import sizes
from .._shared_list.file import Container
from .stand_ins import STAND_INS

_LEAST_BYTES = 1 << 20
_HEAVY = 2000  # a weight that takes a few tenths of a millisecond to load
_LARGEST_ITEM = 1 << 20
_FACTORIES = (None, list, dict, set, tuple, int, float, str, bool)
_IMMUTABLE = (str, bytes, tuple, frozenset)


@dataclasses.dataclass
class Found:
    container: Any
    paths: list[parts.Path]  # every reference to it
    sample: sizes.Sample
    reason: str = ""  # why it is left


class Search:
    """`found` has the large containers. It keeps alive all that it has seen, and goes by ids."""

    def __init__(self, roots: dict[str, object], skip: list[str]) -> None:
        self._references = collections.defaultdict[int, list[parts.Path]](list)
        self._seen: list[object] = []
        self._sampled: list[Found] = []
        self._pinned: set[int] = set()  # the walk sees only some of the references to these
        skipped: dict[str, set[int]] = {name: set() for name in skip}
        for path, value in parts.walk(roots, self._items_to_follow):
            self._references[id(value)].append(path)
            self._seen.append(value)
            for name in skip:
                if _is_named(path, name):
                    skipped[name].add(id(value))
        if unknown := [name for name in skip if not skipped[name]]:
            known = ", ".join(parts.spell(each.paths[0]) for each in self._large()[:10])
            raise ValueError(
                f"shmpool.share was told to skip {unknown[0]!r}, and the dataset has no such part."
                f" Its large containers are: {known or 'none'}."
            )
        self._skipped = set().union(*skipped.values())
        self.found = self._large()
        for each in self.found:
            each.reason = "it is in skip" if self._is_skipped(each) else each.reason
            each.reason = each.reason or self._reason_from_outside(each)

    def replace(self, replacements: list[tuple[object, object]]) -> None:
        """Put each second object wherever the walk saw the first."""
        rebuilt: dict[int, Any] = {}  # the latest form of each tuple
        for old, new in replacements:  # it grows
            for _, holder, _, key, reader in self._references[id(old)]:
                if reader and reader.__name__ == "__dict__":
                    dict.__setitem__(reader.__get__(holder), key, new)
                elif reader:
                    reader.__set__(holder, new)
                elif issubclass(type(holder), tuple):
                    items = list(rebuilt.get(id(holder), holder))
                    items[key] = new
                    rebuilt[id(holder)] = tuple.__new__(type(holder), items)
                    replacements.append((holder, rebuilt[id(holder)]))
                else:
                    kinds: Any = (dict, list, collections.deque)
                    kind = next(each for each in kinds if issubclass(type(holder), each))
                    kind.__setitem__(holder, key, new)

    def _items_to_follow(self, value: Any) -> int | None:
        kind = type(value)
        if issubclass(kind, Container | logging.Logger):
            return 0
        if sizes.length(value) < sizes.FEWEST_ITEMS:
            return None
        found = Found(value, self._references[id(value)], sizes.sample(value))
        self._sampled.append(found)
        if _holds_tables(found):
            found.reason = "its items are datasets or tables, which are searched in turn"
            return None
        found.reason = _reason_from_inside(found)
        if not (found.reason or any(map(_is_large_or_has_identity, found.sample.common.values()))):
            return 0
        found.reason = found.reason or "its items all refer to one object, which each would copy"
        if sizes.length(value) > sizes.SAMPLED:
            self._pinned.update(found.sample.common)
        return sizes.SAMPLED

    def _large(self) -> list[Found]:
        """Small ones count together if they are alike, as in the parts of a ``ConcatDataset``."""
        alike, large = collections.defaultdict(list), []
        for each in self._sampled:
            alike[parts.spell(each.paths[0], with_keys=False)].append(each)
        for group in alike.values():
            if (total := sum(each.sample.size for each in group)) >= _LEAST_BYTES:
                least = min(_LEAST_BYTES, total / len(group) / 10)
                large += [each for each in group if each.sample.size >= least]
        return large

    def _is_skipped(self, found: Found) -> bool:
        holders = {id(found.container)}
        for path in found.paths:
            step: parts.Path | None = path
            while step is not None:
                holders.add(id(step.holder))
                step = step.before
        return not holders.isdisjoint(self._skipped)

    def _reason_from_outside(self, found: Found) -> str:
        if not self._can_replace(found.container):
            return "something holds it that cannot be given another"
        for key, common in found.sample.common.items():
            if key in self._references and not issubclass(type(common), _IMMUTABLE):
                return f"its items refer to {parts.spell(self._references[key][0])}"
        return ""

    def _can_replace(self, value: object) -> bool:
        """A tuple that holds it is replaced in turn."""
        for _, holder, step, _, reader in self._references[id(value)]:
            if reader:  # a compiled class's own field may take only the type that it has
                fits = reader.__name__ == "__dict__" or "__slots__" in vars(reader.__objclass__)
            elif step == "[{}]" and issubclass(type(holder), tuple):
                is_bare = type(holder) is tuple or hasattr(type(holder), "_fields")
                fits = is_bare and self._can_replace(holder)
            else:
                fits = step in ("{}", "[{}]", "[{!r}]")
            if not fits:
                return False
        return id(value) not in self._pinned


def _is_named(path: parts.Path, name: str) -> bool:
    """A name may leave out the start of the path, so that it also fits inside a ``Subset``."""
    name = name.strip().replace('"', "'")
    ending = name if name.startswith(("[", ".")) else f".{name}"
    return any(f".{parts.spell(path, with_keys)}".endswith(ending) for with_keys in (True, False))


def _holds_tables(found: Found) -> bool:
    """A table is looked into, as in ``by_class[label][n]``, so loading it whole would be slow."""
    items, weights = found.sample.items, [each.weight for each in found.sample.measured]
    is_wide = statistics.median(map(sizes.length, items)) >= sizes.length(found.container)
    return (
        statistics.median(weights) > (_HEAVY / 10 if is_wide else _HEAVY)
        or max(weights) >= sizes.HEAVIEST
        or any(issubclass(type(each), Dataset) for each in items)
    )


def _reason_from_inside(found: Found) -> str:
    kind, items = type(found.container), found.sample.items
    if not any(kind is each for each in STAND_INS):
        return (
            f"only a list, a tuple, a dict or a defaultdict can be replaced, and its type is"
            f" {kind.__name__}. Make it one of those; for a data frame, keep"
            " frame.to_dict('records'), or give its text the dtype 'string[pyarrow]'"
        )
    if kind is collections.defaultdict and found.container.default_factory not in _FACTORIES:
        return "it makes missing items with a function of the program's"
    taken = parts.spread(sizes.values(found.container), len(found.container), sizes.SAMPLED)
    empty = sum(each is None or (type(each) in (list, dict, set) and not each) for each in taken)
    is_filler = len(items) == 1 and kind is list and type(items[0]) in (int, float, bool)
    if is_filler or 2 * empty > len(taken):
        return "it looks like a cache, with slots yet to be filled"
    if statistics.mean(each.size for each in found.sample.measured) > _LARGEST_ITEM:
        return "its items are so large that copying one at each read would be slow"
    return ""


def _is_large_or_has_identity(common: object) -> bool:
    """Copies of an object that is equal only to itself would not act as it does."""
    kind = type(common)
    return kind.__eq__ is object.__eq__ or sizes.weight(common) > _HEAVY
