"""Whether both sides gave the same batches."""

from typing import Any

from .records import Record, StreamId
from .runs import SHMPOOL, STOCK, Run, Trial


def judge(trials: list[Trial]) -> dict[str, Any]:
    """A difference counts only at a number of workers with which stock repeats itself."""
    compared, total = 0, 0
    differences: dict[str, Record] = {}
    for trial in trials:
        if len(trial.checked[STOCK]) < 2:
            continue
        (stock, again), (pooled,) = trial.checked[STOCK], trial.checked[SHMPOOL]
        if difference := _first_difference(stock, again):
            differences.setdefault("inconclusive", difference)
        elif difference := _first_difference(stock, pooled):
            differences.setdefault("different", difference)
        for key in stock.streams.keys() | pooled.streams.keys():
            lengths = len(_batches(stock, key)), len(_batches(pooled, key))
            compared, total = compared + min(lengths), total + max(lengths)
    found = [name for name in ("different", "inconclusive") if name in differences]
    verdict = found[0] if found else "identical" if compared else "not compared"
    runs = [run for trial in trials for run in trial.checked[SHMPOOL]]
    batches = [batch for run in runs for key in run.streams for batch in _batches(run, key)]
    return {
        "verdict": verdict,
        "compared": compared,
        "total": total,
        "difference": differences.get(verdict),
        "unread_types": sorted({name for batch in batches for name in batch["unread"]}),
    }


def _first_difference(first: Run, second: Run) -> Record | None:
    streams = second.streams | first.streams
    for key, stream in streams.items():
        ours, theirs = _batches(first, key), _batches(second, key)
        where = {
            "dataset": key.loader.dataset,
            "made_at": key.loader.made_at,
            "rank": key.rank if any(other.rank for other in streams) else None,
            "workers": stream.about["workers"],
        }
        for number, (one, other) in enumerate(zip(ours, theirs, strict=False)):
            for place in one["places"] | other["places"]:
                found = [each["places"].get(place, "nothing ") for each in (one, other)]
                if found[0] != found[1]:
                    kinds = [text.rpartition(" ")[0] for text in found]
                    return where | {"batch": number, "place": place, "found": kinds}
        shorter = first if len(ours) < len(theirs) else second
        if len(ours) != len(theirs) and not shorter.was_stopped:
            kinds = ["no batch" if run is shorter else "a batch" for run in (first, second)]
            return where | {"batch": min(len(ours), len(theirs)), "place": "", "found": kinds}
    return None


def _batches(run: Run, key: StreamId) -> list[Record]:
    return run.streams[key].batches if key in run.streams else []
