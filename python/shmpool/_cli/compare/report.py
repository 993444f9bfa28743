"""The result of a comparison as text."""

import textwrap
from collections.abc import Callable
from statistics import median
from typing import Any

from ..._base.errors import amount
from ..status import table
from .figures import within_noise
from .records import Record
from .runs import SHMPOOL, STOCK

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "batches/s": ("batches_per_second", lambda rate: f"{rate:.{1 if rate >= 10 else 2}f}"),
    "waited for data": ("waited_fraction", "{:.0%}".format),
    "first batch": ("first_batch_seconds", "{:.2f} s".format),
    "epoch": ("epoch_seconds", "{:.2f} s".format),
    "peak memory": ("peak_memory_bytes", amount),
}
_HEADS = ["workers", "batches/s, stock -> shmpool", "gain", *list(_COLUMNS)[1:]]
_OTHER_SAMPLES = "gives OTHER SAMPLES than the program's own count. Is the stream sharded?"
_UNKNOWN_SAMPLES = "may give other samples: the run was too short to tell, or they are all random."


def render(report: Record) -> str:
    loaders, parts = report["loaders"], [_verdict(report["batches"])]
    for failure in report["stock_failures"]:
        head = f"The command fails only on stock{with_count(failure['workers'])}"
        parts.append(f"{head}: it {failure['failure']}.{ending(failure['output'])}")
    for number, loader in enumerate(loaders, 1):
        lines = [f"loader {number}: {_title(loader)}", table([_HEADS, *map(_row, loader["rows"])])]
        lines += [_verdict(loader["batches"])] * (len(loaders) > 1) + _notes(loader)
        if (best := loader["best"]) and loader["batches"]["verdict"] != "different":
            ties = ", and of ".join(map(_choice, best["ties"]))
            lines.append(f"best: {_choice(best)}" + f" (within noise of {ties})" * bool(ties))
        parts.append("\n".join(lines))
    return "\n\n".join([*parts, report["conclusion"]])


def conclusion(report: Record, counts: list[int | None]) -> str:
    """One sentence for the job. Of several counts, it speaks of the fastest that may be used."""
    batches, rows = report["batches"], [row for each in report["loaders"] for row in each["rows"]]
    if batches["verdict"] == "different":
        return "shmpool is NOT safe for this job: it gave other batches than stock, as shown above."
    safety = "shmpool is safe for this job"
    if batches["verdict"] != "identical":
        safety = "Whether shmpool is safe for this job could not be checked"
    elif batches["unstable_fields"] or batches["unread_types"]:
        safety += " in all the fields that could be compared"
    choices = {n: [row for row in rows if n in (None, row["workers"])] for n in counts}
    allowed = [n for n in counts if all(row["same_samples"] for row in choices[n])]
    count = min(allowed or counts, key=lambda n: median(_times(choices[n], SHMPOOL)))
    doubt = "" if allowed else ", which may change its samples,"
    return f"{safety}, and{with_count(count)}{doubt} it {_saving(choices[count])}."


def _times(rows: list[Record], side: str) -> list[float]:
    """In each round, the time for one epoch of every loader."""
    times = (row[side]["epoch_times"] for row in rows if row[side])
    return list(map(sum, zip(*times, strict=False))) or [0]


def _saving(rows: list[Record]) -> str:
    stock, pooled = _times(rows, STOCK), _times(rows, SHMPOOL)
    if any(row["stock_failed"] for row in rows):
        return "lets the job run, which fails on stock"
    if not any(row["workers"] for row in rows):
        return "saves no time, because its loaders have no workers"
    if not any(row["pool_was_on"] for row in rows):
        return "saves no time, because the pool was off"
    if not within_noise(stock, pooled):
        saved = 1 - median(pooled) / median(stock)
        words = f"saves {saved:.0%} of" if saved > 0 else f"adds {-saved:.0%} to"
        return f"{words} an epoch's time{'' if stock[1:] else ', as far as one round can show'}"
    waited = max((row[STOCK] and row[STOCK]["waited_fraction"]) or 0 for row in rows)
    why = "the loop hardly waits for data" if waited < 0.05 else "both sides wait as long for data"
    return f"saves no time that stands out from the noise, because {why}"


def ending(output: str) -> str:
    return f" The end of its output:\n{textwrap.indent(output, '    ')}" if output else ""


def with_count(workers: int | None) -> str:
    return "" if workers is None else f" with num_workers={workers}"


def _verdict(batches: Record) -> str:
    verdict, difference = batches["verdict"], batches["difference"]
    if verdict == "not compared":
        return "batches: not compared, because stock failed or did not read them"
    if verdict == "inconclusive":
        where = _where(difference, "one run", "the other")
        cause = "The usual cause is a generator with no seed, such as np.random.default_rng()."
        return f"batches: nothing can be concluded, as stock differs from itself:\n{where}\n{cause}"
    fields = textwrap.shorten(", ".join(batches["unstable_fields"]), 400, placeholder=" ...")
    repeats = f"stock repeats itself but for {fields}" if fields else "stock repeats itself"
    if verdict == "different":
        where = _where(difference, "stock", "shmpool")
        return f"batches: DIFFERENT, though {repeats}. The first difference:\n{where}"
    text = f"batches: identical ({batches['compared']} of {batches['total']}; {repeats})"
    if unread := batches["unread_types"]:
        text += f"\nThe contents of these could not be read, and may differ: {', '.join(unread)}"
    return text


def _where(difference: Record, first: str, second: str) -> str:
    place = ", ".join(filter(None, [f"batch {difference['batch']}", difference["place"]]))
    one, other = difference["found"]
    what = f"{first} has {one}, and {second} has {other}"
    what = f"the values differ ({one})" if one == other else what
    rank = "" if difference["rank"] is None else f", rank {difference['rank']}"
    return f"  {place}: {what}; num_workers={difference['workers']}{rank}"


def _title(loader: Record) -> str:
    samples = "" if loader["samples"] is None else f", {loader['samples']:,} samples"
    ranks = f", in each of {loader['processes']} processes" if loader["processes"] > 1 else ""
    return f"{loader['dataset']}{samples}, made at {loader['made_at'] or 'an unknown line'}{ranks}"


def _row(row: Record) -> list[str]:
    cells = [str(row["workers"])]
    for name, form in _COLUMNS.values():
        values = [row[side] and row[side][name] for side in (STOCK, SHMPOOL)]
        before, after = ("-" if value is None else form(value) for value in values)
        before = before.removesuffix(" " + after.partition(" ")[2])  # a unit that both have
        cells.append(f"{'failed' if row['stock_failed'] else before} -> {after}")
    return [*cells[:2], _gain(row["gain"]), *cells[2:]]


def _gain(gain: Record | None) -> str:
    if gain is None:
        return "-"
    if gain["within_noise"] is None:
        return f"{gain['ratio']:.2f} (one round)"
    text = f"{gain['ratio']:.2f} ({gain['low']:.2f}-{gain['high']:.2f})"
    return f"{text}, within noise" if gain["within_noise"] else text


def _notes(loader: Record) -> list[str]:
    rows, notes = loader["rows"], []
    if not any(row["workers"] for row in rows):
        notes.append("With no workers, this loader does not use the pool. Try --workers 0,2,4.")
    if any(row["workers"] and not row["pool_was_on"] for row in rows):
        notes.append("The pool was off on both sides. Does the program call shmpool.disable()?")
    if not loader["in_order"]:
        notes.append("This loader was timed with its in_order=False, but checked in order.")
    for row in (row for row in rows if not row["same_samples"]):
        fault = _UNKNOWN_SAMPLES if row["same_samples"] is None else _OTHER_SAMPLES
        notes.append(f"num_workers={row['workers']} {fault}")
    return notes


def _choice(choice: Record) -> str:
    return ("SHMPOOL=1" if choice["side"] == SHMPOOL else "stock") + with_count(choice["workers"])
