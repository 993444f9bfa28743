"""Results as Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from sources import PAIR, STOCK

Group = dict[str, list[dict[str, float]]]  # the runs of each source
FIGURES = {
    "cpu_ms": "Trainer CPU, ms a batch",
    "p99_wait_ms": "99th-percentile wait, ms",
    "peak_rss_mib": "Peak summed RSS, MiB",
    "peak_footprint_mib": "Peak footprint, MiB",
}


def tables(results: dict[str, Any], headings: dict[str, str]) -> str:
    parts = [", ".join(f"{name} {value}" for name, value in results["machine"].items())]
    if "pipelines" in results:
        groups = grouped(results["pipelines"])
        parts += ["### Pipelines", speeds(groups)]
        parts += [by_source(groups, figure) for figure in ("cpu_ms", "peak_footprint_mib")]
    if "jobs" in results:
        parts += ["### Whole jobs", whole_jobs(grouped(results["jobs"]))]
    if "transport" in results:
        groups = grouped(results["transport"])
        figures = ["cpu_ms", "p99_wait_ms", "peak_footprint_mib"]
        parts += ["### Transport only, with persistent workers", speeds(groups)]
        parts.append(costs(groups, (*PAIR, "SPDL"), figures))
    if "restarts" in results:
        parts += ["### Transport only, with new workers each epoch"]
        parts.append(speeds(grouped(results["restarts"])))
    if "queues" in results:
        parts += ["### Queues", speeds(grouped(results["queues"]), "items")]
    if "scaling" in results:
        parts += ["### Scaling", speeds(grouped(results["scaling"]))]
    if "rss" in results:
        figures = ["peak_rss_mib", "peak_footprint_mib"]
        parts += ["### Memory with 16 workers", costs(grouped(results["rss"]), PAIR, figures)]
    parts += [
        f"### {text}\n\n{results[name]}" for name, text in headings.items() if name in results
    ]
    return "\n\n".join(parts) + "\n"


def grouped(cases: list[dict[str, Any]]) -> dict[str, Group]:
    groups: dict[str, Group] = {}
    for case in cases:
        groups.setdefault(case["workload"], {})[case["source"]] = case["runs"]
    return groups


def sources_of(groups: dict[str, Group]) -> list[str]:
    return list(dict.fromkeys(source for group in groups.values() for source in group))


def median(runs: list[dict[str, float]], figure: str) -> float:
    return statistics.median(run[figure] for run in runs)


def multiples(group: Group, source: str) -> tuple[float, float, float]:
    """The median, slowest and fastest run, over stock's median."""
    base = median(group[STOCK], "per_s")
    rates = [run["per_s"] / base for run in group[source]]
    return statistics.median(rates), min(rates), max(rates)


def speeds(groups: dict[str, Group], unit: str = "batches") -> str:
    sources = [source for source in sources_of(groups) if source != STOCK]

    def row(title: str, group: Group) -> list[str]:
        rates = [run["per_s"] for run in group[STOCK]]
        cells = [spread(*multiples(group, name)) if name in group else "" for name in sources]
        return [title, spread(statistics.median(rates), min(rates), max(rates)), *cells]

    return table(["Workload", f"{STOCK}, {unit}/s", *sources], map(row, groups, groups.values()))


def by_source(groups: dict[str, Group], figure: str) -> str:
    sources = sources_of(groups)
    rows = (
        [title, *(short(median(group[name], figure)) for name in sources)]
        for title, group in groups.items()
    )
    return table([FIGURES[figure], *sources], rows)


def costs(groups: dict[str, Group], wanted: Sequence[str], figures: Sequence[str]) -> str:
    sources = [name for name in wanted if name in sources_of(groups)]

    def row(title: str, group: Group) -> list[str]:
        runs = [group[name] for name in sources if name in group]
        return [title, *(" / ".join(short(median(each, f)) for each in runs) for f in figures)]

    heads = [" / ".join(sources), *(FIGURES[figure] for figure in figures)]
    return table(heads, map(row, groups, groups.values()))


def whole_jobs(groups: dict[str, Group]) -> str:
    """The gains are small beside the machine's drift, so each run is set against its neighbour."""

    def row(title: str, group: Group) -> list[str]:
        cells = [title, short(median(group[STOCK], "seconds"))]
        for figure in ("seconds", "cpu_seconds"):
            pairs = zip(group[STOCK], group["shmpool"], strict=True)
            gains = [stock[figure] / ours[figure] for stock, ours in pairs]
            cells.append(spread(statistics.median(gains), min(gains), max(gains)))
        return cells

    heads = ["Job", "Stock, s", "Speed, times stock", "Stock's CPU time over shmpool's"]
    return table(heads, map(row, groups, groups.values()))


def short(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 2 else 2}f}"


def spread(middle: float, least: float, most: float) -> str:
    if least == most:
        return short(middle)
    return f"{short(middle)} ({short(least)}\N{EN DASH}{short(most)})"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))
