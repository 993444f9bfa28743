"""Results as Markdown tables and as a chart."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

BASELINE = "file_descriptor"
Group = dict[str, list[dict[str, float]]]  # the runs of each source


def tables(results: dict[str, Any]) -> str:
    parts = [", ".join(f"{name} {value}" for name, value in results["machine"].items())]
    if "headline" in results:
        persistent = grouped(results["headline"])
        parts += ["### Persistent workers", speeds(persistent)]
        parts += ["### New workers each epoch", speeds(grouped(results["headline"], False))]
        parts += ["### Trainer CPU, waits and memory", costs(persistent)]
    if "scaling" in results:
        parts += ["### Scaling", speeds(grouped(results["scaling"]))]
    if "jpeg" in results:
        parts += ["### JPEG decoding", speeds(grouped(results["jpeg"]))]
    if "holds" in results:
        parts += ["### Many kept tensors", holds(results["holds"])]
    return "\n\n".join(parts) + "\n"


def grouped(cases: list[dict[str, Any]], persistent: bool = True) -> dict[str, Group]:
    groups: dict[str, Group] = {}
    for case in cases:
        if case["persistent"] == persistent:
            workers = "" if case["workers"] == 2 else f", num_workers={case['workers']}"
            groups.setdefault(case["workload"] + workers, {})[case["source"]] = case["runs"]
    return groups


def median(runs: list[dict[str, float]], figure: str) -> float:
    return statistics.median(run[figure] for run in runs)


def multiples(group: Group, source: str) -> tuple[float, float, float]:
    """The median, slowest and fastest run, over the baseline's median."""
    base = median(group[BASELINE], "batches_per_s")
    rates = [run["batches_per_s"] / base for run in group[source]]
    return statistics.median(rates), min(rates), max(rates)


def speeds(groups: dict[str, Group]) -> str:
    sources = [source for source in next(iter(groups.values())) if source != BASELINE]

    def row(title: str, group: Group) -> list[str]:
        rates = [run["batches_per_s"] for run in group[BASELINE]]
        cells = [spread(*multiples(group, name)) if name in group else "" for name in sources]
        return [title, spread(statistics.median(rates), min(rates), max(rates)), *cells]

    return table(
        ["Workload", f"{BASELINE}, batches/s", *sources], map(row, groups, groups.values())
    )


def costs(groups: dict[str, Group]) -> str:
    figures = {
        "trainer_cpu_ms": "Trainer CPU, ms a batch",
        "p99_wait_ms": "99th-percentile wait, ms",
        "peak_pss_mib": "Peak PSS, MiB",
        "peak_footprint_mib": "Peak footprint, MiB",
    }

    def row(title: str, group: Group) -> list[str]:
        runs = [group[name] for name in ("shmpool", BASELINE, "SPDL") if name in group]
        return [title, *(" / ".join(short(median(each, f)) for each in runs) for f in figures)]

    heads = [f"shmpool / {BASELINE} / SPDL", *figures.values()]
    return table(heads, map(row, groups, groups.values()))


def holds(results: list[dict[str, float]]) -> str:
    figures = {
        "allocate_us": "Allocate and free a block, µs",
        "release_us": "Drop a kept tensor, µs",
        "start_ms": "Start and stop 2 workers, ms",
        "stock_start_ms": "The same on stock, with private tensors",
    }
    rows = ([f"{row['kept']:,}", *(short(row[name]) for name in figures)] for row in results)
    return table(["Tensors kept", *figures.values()], rows)


def short(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 2 else 2}f}"


def spread(middle: float, least: float, most: float) -> str:
    return f"{short(middle)} ({short(least)}\N{EN DASH}{short(most)})"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    groups = {
        name: group for name, group in grouped(results["headline"]).items() if "SPDL" in group
    }
    colours = {"shmpool": "#0b62a4", "SPDL": "#e69f00", "file_system": "#999999"}
    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for place, (source, colour) in enumerate(colours.items()):
        values = [multiples(group, source)[0] for group in groups.values()]
        rows = [row + 0.27 * (place - 1) for row in range(len(groups))]
        bars = axes.barh(rows, values, height=0.27, color=colour, label=source)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_xlabel("Batches a second, as a multiple of stock torch (file_descriptor)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None})
