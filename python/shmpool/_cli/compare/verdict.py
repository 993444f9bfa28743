"""Whether both sides gave the same batches, and each number of workers the same samples."""

import collections
import json
import re
from collections.abc import Iterator

from .records import LoaderId, Reading, Record
from .runs import SHMPOOL, STOCK, Run, Trial

_WORST_FIRST = "different", "inconclusive", "identical", "not compared"
_ALIKE = 0.8  # the least ratio of two shares of distinct samples that chance can explain


def combine(*given: Record | None) -> Record:
    verdicts = [each for each in given if each]
    worst = min(verdicts, key=lambda each: _WORST_FIRST.index(each["verdict"]))
    sums = {name: sum(each[name] for each in verdicts) for name in ("compared", "total")}
    lists = "unread_types", "unstable_fields"
    return worst | sums | {name: sorted({x for v in verdicts for x in v[name]}) for name in lists}


def judge(trial: Trial, loader: LoaderId) -> Record:
    """A difference counts only in a field in which stock repeats itself."""
    (pooled,), stocks = trial.good(SHMPOOL, checks=True), trial.good(STOCK, checks=True)
    stock, again = stocks if len(stocks) == 2 else (Run(STOCK, None, True),) * 2
    unstable = _differences(stock, again, loader)
    found = _differences(stock, pooled, loader)
    found = {place: each for place, each in found.items() if not _is_within(place, unstable)}
    pairs = [pair for _, *pair in _pairs(stock, pooled, loader) if pair[0]["event"] == "batch"]
    places = {place for pair in pairs for place in pair[0]["places"]}
    places -= {outer for place in unstable for outer in _places_around(place)}
    has_rest = any(not _is_within(place, unstable) for place in places)
    otherwise = "identical" if has_rest else "inconclusive" if unstable else "not compared"
    readings = [run.loaders.get(loader, {}).values() for run in (stock, pooled)]
    batches = [[batch for each in side for batch in each.batches()] for side in readings]
    alike = {re.sub(r"(?<=.)\[\d+\]", "[]", place): place for place in sorted(unstable)[::-1]}
    return {
        "verdict": "different" if found else otherwise,
        "compared": sum(pair[1]["event"] == "batch" for pair in pairs),
        "total": max(map(len, batches)),
        "difference": next(iter((found or ({} if has_rest else unstable)).values()), None),
        "unread_types": [name for batch in batches[1] for name in batch["unread"]],
        "unstable_fields": list(alike.values()),  # one stands for all the items of a list
    }


def _pairs(first: Run, second: Run, loader: LoaderId) -> Iterator[tuple[Record, Record, Record]]:
    """Epoch by epoch, as far as both runs have read. Each pair comes with where it stands."""
    readings = first.loaders.get(loader, {})
    for key, reading in readings.items():
        where = {"batch": 0, "dataset": loader.dataset, "made_at": loader.made_at}
        where["rank"] = key[0] if any(rank for rank, _ in readings) else None
        where["workers"], number = reading.about["workers"], 0
        other = second.loaders.get(loader, {}).get(key, Reading({}, []))
        for ours, theirs in zip(reading.epochs, other.epochs, strict=False):
            for step, pair in enumerate(zip(ours, theirs, strict=False)):
                yield where | {"batch": number + step}, *pair
            number += sum(record["event"] == "batch" for record in ours)


def _differences(first: Run, second: Run, loader: LoaderId) -> dict[str, Record]:
    """The first in each place."""
    found: dict[str, Record] = {}
    for where, *pair in _pairs(first, second, loader):
        sides = [each["places"] for each in pair]
        if pair[0]["event"] != pair[1]["event"]:
            sides = [{"": "no batch " if each["event"] == "end" else "a batch "} for each in pair]
        for place in sides[0] | sides[1]:
            texts = [side.get(place, "nothing ") for side in sides]
            if texts[0] != texts[1] and place not in found:
                kinds = [text.rpartition(" ")[0] for text in texts]
                found[place] = where | {"place": place, "found": kinds}
    return found


def _places_around(place: str) -> list[str]:
    return [place[: step.start()] for step in re.finditer(r"[\[.]|$", place)]


def _is_within(place: str, others: dict[str, Record]) -> bool:
    return any(outer in others for outer in _places_around(place))


def same_samples(own: Run, other: Run, loader: LoaderId) -> bool | None:
    """Whether `other` read the samples that the program's own count does. None if it is unknown."""
    found = [run.loaders[loader] for run in (other, own) if loader in run.loaders]
    sides = [readings[min(readings)] for readings in found]
    if not sides[0].about["is_stream"]:
        return True  # the sampler, which runs in the loop's process, chooses the samples
    if len(sides) < 2 or sides[0].about["workers"] == sides[1].about["workers"]:
        return len(sides) == 2 or None
    epochs = [max(each.epochs, key=lambda epoch: epoch[-1]["event"] == "end") for each in sides]
    lists = [[x for record in epoch for x in json.loads(record["samples"])] for epoch in epochs]
    is_whole = [epoch[-1]["event"] == "end" for epoch in epochs]
    if any(is_whole[side] and len(lists[side]) < len(lists[1 - side]) for side in (0, 1)):
        return False
    shares = [len(set(map(str, each))) / max(1, len(each)) for each in lists]
    if min(shares) < _ALIKE * max(shares):
        return False
    # Random transforms draw anew in each worker, so one field that tells samples apart must do.
    for place in lists[0][0] if all(is_whole) and lists[0] else ():
        ours, theirs = (collections.Counter(x.get(place) for x in each) for each in lists)
        if ours == theirs and len(ours) > 1:
            return True
    return None
