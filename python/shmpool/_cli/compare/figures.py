"""Rates, waits and gains, from the runs that were timed."""

import collections
import math
import statistics
from typing import Any, NamedTuple

from .records import LoaderId, Record, Stream
from .runs import SHMPOOL, STOCK, Run, Trial

_LEAST_GAIN = 0.02
_STANDARD_ERRORS = 3


class _Timing(NamedTuple):
    rate: float | None  # None if no epoch had a second batch
    waited: float | None
    first_batch: float


def of_loaders(trials: list[Trial]) -> list[Record]:
    loaders: dict[LoaderId, Record] = {}
    for trial in trials:
        streams = trial.checked[SHMPOOL][0].streams
        for loader in dict.fromkeys(key.loader for key in streams):
            own = [stream for key, stream in streams.items() if key.loader == loader]
            about = {name: own[0].about[name] for name in ("dataset", "samples", "made_at")}
            about |= {"in_order": own[0].about["in_order"], "processes": len(own), "rows": []}
            loaders.setdefault(loader, about)["rows"].append(_row(trial, loader, own[0]))
    return [loader | {"best": _best(loader["rows"])} for loader in loaders.values()]


def _row(trial: Trial, loader: LoaderId, stream: Stream) -> Record:
    stock = None if trial.stock_failure else _side(trial, STOCK, loader)
    pooled = _side(trial, SHMPOOL, loader)
    gain = None
    if stock and pooled and stock["rates"] and pooled["rates"]:
        ratios = [ours / its for its, ours in zip(stock["rates"], pooled["rates"], strict=False)]
        gain = {
            "ratio": pooled["batches_per_second"] / stock["batches_per_second"],
            "low": min(ratios),
            "high": max(ratios),
            "within_noise": _within_noise(stock["rates"], pooled["rates"]),
        }
    return {
        "workers": stream.about["workers"],
        "stock": stock,
        "shmpool": pooled,
        "gain": gain,
        "stock_failed": trial.stock_failure is not None,
        "pool_was_on": any(batch["pooled"] for batch in stream.batches),
    }


def _side(trial: Trial, side: str, loader: LoaderId) -> Record | None:
    timings = [timing for run in trial.timed[side] if (timing := _timing(run, loader))]
    if not timings:
        return None
    rates = [timing.rate for timing in timings if timing.rate is not None]
    waits = [timing.waited for timing in timings if timing.waited is not None]
    return {
        "batches_per_second": statistics.median(rates) if rates else None,
        "rates": rates,
        "waited_fraction": statistics.median(waits) if waits else None,
        "first_batch_seconds": statistics.median(timing.first_batch for timing in timings),
        "peak_memory_bytes": trial.checked[side][0].peak_memory or None,
    }


def _timing(run: Run, loader: LoaderId) -> _Timing | None:
    """The time between two epochs is left out, since the program does other things then."""
    count, seconds, waited, firsts = 0, 0.0, 0.0, []
    for stream in (stream for key, stream in run.streams.items() if key.loader == loader):
        epochs = collections.defaultdict(list)
        for batch in stream.batches:
            epochs[batch["epoch"]].append(batch)
        for batches in epochs.values():
            firsts.append(batches[0]["waited"])
            # The workers' first batches arrive together, which would flatter a larger number.
            skipped = max(1, min(stream.about["workers"], len(batches) // 2))
            count += len(batches) - skipped
            seconds += batches[-1]["at"] - batches[skipped - 1]["at"]
            waited += sum(batch["waited"] for batch in batches[skipped:])
    if not firsts:
        return None
    first = statistics.mean(firsts)
    return (
        _Timing(count / seconds, waited / seconds, first) if count else _Timing(None, None, first)
    )


def _within_noise(first: list[float], second: list[float]) -> bool | None:
    """None if there are too few rounds to show the noise."""
    if min(len(first), len(second)) < 2:
        return None
    logs = [list(map(math.log, rates)) for rates in (first, second)]
    error = math.sqrt(sum(statistics.variance(each) / len(each) for each in logs))
    difference = abs(statistics.mean(logs[0]) - statistics.mean(logs[1]))
    return difference < max(_LEAST_GAIN, _STANDARD_ERRORS * error)


def _best(rows: list[Record]) -> Record | None:
    """The fastest choice, with those that the noise does not tell from it."""
    choices: list[tuple[dict[str, Any], Record]] = [
        ({"side": side, "workers": row["workers"]}, row[side])
        for row in rows
        for side in (STOCK, SHMPOOL)
        if row[side] and row[side]["rates"]
    ]
    if not choices:
        return None
    choices.sort(key=lambda choice: -choice[1]["batches_per_second"])
    (best, figures), *others = choices
    ties = [each for each, its in others if _within_noise(figures["rates"], its["rates"])]
    return best | {"ties": ties}
