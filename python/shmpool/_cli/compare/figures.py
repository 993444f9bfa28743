"""Rates, waits and gains, from the runs that were timed."""

import itertools
import math
from statistics import fmean, median, variance
from typing import NamedTuple

from . import verdict
from .records import LoaderId, Reading, Record
from .runs import SHMPOOL, STOCK, Run, Trial

_LEAST_GAIN = 0.02
_STANDARD_ERRORS = 3


class _Timing(NamedTuple):
    rate: float | None  # None if no epoch had a second batch
    waited: float | None
    first_batch: float
    epoch: float


def of_loaders(trials: list[Trial], own: Run) -> list[Record]:
    """`own` is a checked run with the program's own numbers of workers."""
    loaders: dict[LoaderId, Record] = {}
    for trial in trials:
        for loader, readings in trial.good(SHMPOOL, checks=True)[0].loaders.items():
            first = readings[min(readings)]
            about = {key: first.about[key] for key in ("dataset", "samples", "made_at", "in_order")}
            found = loaders.setdefault(loader, about | {"processes": len(readings), "rows": []})
            found["rows"].append(_row(trial, loader, first, own))
            found["best"], earlier = _best(found["rows"]), found.get("batches")
            found["batches"] = verdict.combine(earlier, verdict.judge(trial, loader))
    return list(loaders.values())


def _row(trial: Trial, loader: LoaderId, reading: Reading, own: Run) -> Record:
    stock = None if trial.failed() else _side(trial, STOCK, loader)
    pooled, gain = _side(trial, SHMPOOL, loader), None
    if stock and pooled and stock["rates"] and pooled["rates"]:
        ratios = [ours / its for its, ours in zip(stock["rates"], pooled["rates"], strict=False)]
        is_noise = within_noise(stock["rates"], pooled["rates"])
        gain = {"ratio": pooled["batches_per_second"] / stock["batches_per_second"]}
        gain |= {"low": min(ratios), "high": max(ratios)}
        gain |= {"within_noise": is_noise if len(ratios) > 1 else None}
    return {
        "workers": reading.about["workers"],
        "stock": stock,
        "shmpool": pooled,
        "gain": gain,
        "stock_failed": trial.failed() is not None,
        "pool_was_on": any(record["pooled"] for record in reading.batches()),
        "same_samples": verdict.same_samples(own, trial.good(SHMPOOL, checks=True)[0], loader),
    }


def _side(trial: Trial, side: str, loader: LoaderId) -> Record | None:
    timings = [_timing(run, loader) for run in trial.good(side, False) if loader in run.loaders]
    if not timings:
        return None
    rates = [timing.rate for timing in timings if timing.rate is not None]
    waits = [timing.waited for timing in timings if timing.waited is not None]
    return {
        "batches_per_second": median(rates) if rates else None,
        "rates": rates,
        "waited_fraction": median(waits) if waits else None,
        "first_batch_seconds": median(timing.first_batch for timing in timings),
        "peak_memory_bytes": trial.good(side, checks=True)[0].peak_memory or None,
        "epoch_seconds": median(timing.epoch for timing in timings),
        "epoch_times": [timing.epoch for timing in timings],
    }


def _timing(run: Run, loader: LoaderId) -> _Timing:
    """The same steps count at every number of workers: all but the first, which may compile."""
    steps, steady, firsts, epochs = [], [], [], []
    for about, read in run.loaders[loader].values():
        steps += [b["began"] - a["at"] for epoch in read for a, b in itertools.pairwise(epoch)][1:]
        for epoch in read:
            waits = [record["at"] - record["began"] for record in epoch]
            count = sum(record["event"] == "batch" for record in epoch)
            firsts.append(waits[0])
            # The workers' first batches arrive together, which would flatter a larger number.
            steady += waits[max(1, min(about["workers"], count // 2)) : count]
            is_cut = run.was_stopped and epoch is read[-1] and count == len(epoch)
            if not is_cut or len(read) == 1:  # then its rest is taken to go at the steady rate
                epochs.append((sum(waits), count, max(0, is_cut * about.get("length", 0) - count)))
    step, wait = fmean(steps or [0]), fmean(steady or [0])
    whole = fmean(waited + count * step + rest * (step + wait) for waited, count, rest in epochs)
    if not (steady and step + wait):
        return _Timing(None, None, fmean(firsts), whole)
    return _Timing(1 / (step + wait), wait / (step + wait), fmean(firsts), whole)


def within_noise(first: list[float], second: list[float]) -> bool:
    logs = [[math.log(max(value, 1e-9)) for value in each] for each in (first, second)]
    error = math.sqrt(sum(variance(each) / len(each) for each in logs if len(each) > 1))
    return abs(fmean(logs[0]) - fmean(logs[1])) < max(_LEAST_GAIN, _STANDARD_ERRORS * error)


def _best(rows: list[Record]) -> Record | None:
    """Of the choices within noise of the shortest epoch, the one with the fewest workers."""
    choices = [
        (row["workers"], side, row[side]["epoch_times"])
        for row in sorted(rows, key=lambda row: row["workers"])
        for side in (STOCK, SHMPOOL)
        if row[side] and row["same_samples"]
    ]
    shortest: list[float] = min((times for *_, times in choices), key=median, default=[])
    ties = [{"side": s, "workers": n} for n, s, times in choices if within_noise(shortest, times)]
    return ties[0] | {"ties": ties[1:]} if ties else None
