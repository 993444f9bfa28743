"""The result of a comparison as text."""

import textwrap
from collections.abc import Callable
from typing import Any

from ..._base.errors import amount
from .records import Record
from .runs import SHMPOOL, STOCK

_HEADS = ["workers", "stock, batches/s", "shmpool, batches/s", "gain"]
_HEADS += ["waited for data", "first batch", "peak memory"]
_USUAL_CAUSES = (
    "Usual causes: a generator with no seed, such as np.random.default_rng(); a seed from the"
    " clock; a time, a pid or a temporary path in the batch; torch.empty; threads in the dataset;"
    " a run that resumes from the one before."
)


def render(report: Record) -> str:
    batches, loaders = report["batches"], report["loaders"]
    parts = [_verdict(batches, name_loader=len(loaders) > 1)]
    for failure in report["stock_failures"]:
        count = "" if failure["workers"] is None else f" with num_workers={failure['workers']}"
        parts.append(
            f"The command fails only on stock{count}: it {failure['failure']}."
            + ending(failure["output"])
        )
    for number, loader in enumerate(loaders, 1):
        parts.append(f"loader {number}: {_title(loader)}\n{_table(loader['rows'])}")
        lines = _notes(loader)
        if loader["best"] and batches["verdict"] != "different":
            lines.append(_best(loader["best"]))
        parts.append("\n".join(lines))
    return "\n\n".join(filter(None, parts))


def ending(output: str) -> str:
    return f" The end of its output:\n{textwrap.indent(output, '    ')}" if output else ""


def _verdict(batches: Record, name_loader: bool) -> str:
    verdict, difference = batches["verdict"], batches["difference"]
    if verdict == "not compared":
        return "batches: not compared, because the command fails on stock"
    if verdict == "different":
        where = _where(difference, name_loader, "stock", "shmpool")
        return f"batches: DIFFERENT, though stock repeats itself. The first difference:\n{where}"
    if verdict == "inconclusive":
        where = _where(difference, name_loader, "one run", "the other")
        head = "batches: nothing can be concluded, because stock differs from itself:"
        return "\n".join([head, where, textwrap.fill(_USUAL_CAUSES, 100)])
    text = f"batches: identical ({batches['compared']} of {batches['total']}; stock repeats itself)"
    if unread := batches["unread_types"]:
        text += f"\nThe contents of these could not be read, and may differ: {', '.join(unread)}"
    return text


def _where(difference: Record, name_loader: bool, first: str, second: str) -> str:
    place = ", ".join(filter(None, [f"batch {difference['batch']}", difference["place"]]))
    one, other = difference["found"]
    what = f"{first} has {one}, and {second} has {other}"
    if one == other:
        what = f"the values differ ({one})"
    context = [f"num_workers={difference['workers']}"]
    if difference["rank"] is not None:
        context.append(f"rank {difference['rank']}")
    if name_loader:
        context.append(f"{difference['dataset']} at {difference['made_at']}")
    return f"  {place}: {what}; {', '.join(context)}"


def _title(loader: Record) -> str:
    words = [loader["dataset"]]
    if loader["samples"] is not None:
        words.append(f"{loader['samples']:,} samples")
    if loader["made_at"]:
        words.append(f"made at {loader['made_at']}")
    if loader["processes"] > 1:
        words.append(f"in each of {loader['processes']} processes")
    return ", ".join(words)


def _table(rows: list[Record]) -> str:
    lines = [_HEADS]
    for row in rows:
        rates = _both(row, "batches_per_second", lambda rate: f"{rate:.{1 if rate >= 10 else 2}f}")
        changes = [
            _both(row, "waited_fraction", "{:.0%}".format),
            _both(row, "first_batch_seconds", "{:.2f} s".format),
            _both(row, "peak_memory_bytes", amount),
        ]
        stock = "failed" if row["stock_failed"] else rates[0]
        lines.append(
            [str(row["workers"]), stock, rates[1], _gain(row["gain"]), *map(_change, changes)]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _both(row: Record, name: str, form: Callable[[Any], str]) -> list[str]:
    values = [row[side] and row[side][name] for side in (STOCK, SHMPOOL)]
    return ["-" if value is None else form(value) for value in values]


def _change(pair: list[str]) -> str:
    before, after = pair
    unit = " " + after.partition(" ")[2]
    return after if before == "-" else f"{before.removesuffix(unit)} -> {after}"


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
        notes.append(
            "This loader has no workers, so it does not use the pool. Try --workers 0,2,4."
        )
    if any(row["workers"] and not row["pool_was_on"] for row in rows):
        notes.append("The pool was off on both sides. Does the program call shmpool.disable()?")
    if not loader["in_order"]:
        notes.append("This loader was timed with its in_order=False, but checked in order.")
    if not loader["best"]:
        notes.append("There is no rate, because no epoch of this loader had a second batch.")
    return notes


def _best(best: Record) -> str:
    ties = ", and of ".join(map(_choice, best["ties"]))
    return f"best: {_choice(best)}" + (f" (within noise of {ties})" if ties else "")


def _choice(choice: Record) -> str:
    side = "SHMPOOL=1" if choice["side"] == SHMPOOL else "stock"
    return f"{side} with num_workers={choice['workers']}"
