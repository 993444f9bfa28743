"""Draws the Markdown tables and the charts from saved results."""

import dataclasses
import itertools
import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from suite import PAIR, SHMPOOL, STOCK, Figures

PEAK = "peak_footprint_mib"


@dataclasses.dataclass
class Row:
    """For each source of a workload, its rounds and those of the sources that ran beside it."""

    title: str
    place: int
    machine: str = ""
    together: dict[str, dict[str, list[Figures]]] = dataclasses.field(default_factory=dict)
    other_builds: set[str] = dataclasses.field(default_factory=set)

    def values(self, source: str, figure: str, beside: str = SHMPOOL) -> list[Any]:
        """A figure in each round, if possible from the run that measured the source `beside`."""
        runs = self.together.get(beside, {}).get(source) or self.together[source][source]
        runs = [run for run in runs if figure in run]
        # Sampling its memory slows a program, so rounds without sampling are preferred.
        return [run[figure] for run in [run for run in runs if PEAK not in run] or runs]

    def median(self, source: str, figure: str, beside: str = SHMPOOL) -> float:
        return float(statistics.median(self.values(source, figure, beside)))

    def multiples(self, source: str) -> list[float]:
        stock = self.median(STOCK, "per_s", beside=source)
        return [each / stock for each in self.values(source, "per_s", beside=source)]

    def paired(self, figure: str, above: str, below: str) -> list[float]:
        """Each round is set against its neighbour, for gains that are small beside the drift."""
        beside = below if above == STOCK else above
        firsts, seconds = (self.values(source, figure, beside) for source in (above, below))
        # A source that ran only once is set against every round of the other.
        return [first / second for first, second in zip(itertools.cycle(firsts), seconds)]

    def growth(self, source: str) -> float:
        """Building a dataset may take more memory than reading it, so only the reading counts."""
        run = self.together[source][source][0]
        return float(max(size for _, size in over_time(run)) - run["base_mib"])


def over_time(run: Figures) -> list[tuple[float, float]]:
    points = [(at, size) for at, size in run["timeline"] if 0 < at < run["seconds"]]
    return [(0, run["base_mib"]), *points]


Results = dict[str, dict[str, Row]]  # By suite and workload.
Column = tuple[str, Callable[[Row], str]]


def read(paths: Iterable[Path]) -> Results:
    """A case that is in several files is taken from the last."""
    results: Results = {}
    for path in paths:
        saved = json.loads(path.read_text())
        groups: dict[tuple[str, str], dict[str, list[Figures]]] = {}
        for run in saved["runs"]:
            group = groups.setdefault((run["suite"], run["workload"]), {})
            group.setdefault(run["source"], []).append(run)
            rows = results.setdefault(run["suite"], {})
            row = rows.setdefault(run["workload"], Row(run["title"], run["place"]))
            row.together[run["source"]], row.machine = group, saved["machine"]
            row.other_builds.update(group.keys() & saved["beside"])
    for name, row in results.get("restarts", {}).items():
        runs, transport = row.together.get(SHMPOOL, {}), results.get("transport", {})
        if STOCK in runs and name in transport:  # The table of transport has a column for these.
            transport[name].together["restarted"] = runs | {"restarted": runs[SHMPOOL]}
    return {
        suite: dict(sorted(rows.items(), key=lambda item: item[1].place))
        for suite, rows in results.items()
    }


def short(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 2 else 2}f}"


def spread(values: Sequence[float]) -> str:
    middle, least, most = (short(pick(values)) for pick in (statistics.median, min, max))
    return middle if len(values) == 1 else f"{middle} ({least}\N{EN DASH}{most})"


def line(figures: Figures) -> str:
    numbers = {name: value for name, value in figures.items() if isinstance(value, float)}
    return ", ".join(f"{name} {short(value)}" for name, value in numbers.items())


def medians(head: str, figure: str, *sources: str) -> Column:
    return head, lambda row: ", ".join(short(row.median(each, figure)) for each in sources)


def times_stock(source: str, head: str = "") -> Column:
    return head or source, lambda row: spread(row.multiples(source))


def speeds(unit: str, *others: str) -> list[Column]:
    stock: Column = f"Stock, {unit}/s", lambda row: spread(row.values(STOCK, "per_s"))
    return [stock, *map(times_stock, (SHMPOOL, *others))]


def by_source(figure: str, sources: Sequence[str]) -> list[Column]:
    return [medians(source, figure, source) for source in sources]


def gain(head: str, figure: str) -> Column:
    return head, lambda row: spread(row.paired(figure, STOCK, SHMPOOL))


def growth(source: str) -> Column:
    def cell(row: Row) -> str:
        copies = row.growth(source) / row.median(STOCK, "dataset_mib")
        return f"{row.growth(source):.0f} ({copies:.2f})"

    return source, cell


def cost_of_diagnostics(row: Row) -> str:
    cost, error = (row.median(SHMPOOL, figure) for figure in ("cost_percent", "error_percent"))
    return f"{cost:.1f}% \N{PLUS-MINUS SIGN} {error:.1f}%"


FOOTPRINTS = medians("Peak footprint, MiB: stock, shmpool", PEAK, *PAIR)
REMEDIES = (*PAIR, "gc.freeze", "SharedList")
# The columns of each table, by its suite and its first heading. Empty ones are not drawn.
TABLES: dict[tuple[str, str], list[Column]] = {
    ("pipelines", "Workload"): speeds("batches", "THP", "jemalloc", "tcmalloc"),
    ("pipelines", "Pipeline"): [
        medians("Stock's footprint, MiB", PEAK, STOCK),
        medians("shmpool's", PEAK, SHMPOOL),
        medians("tcmalloc's", PEAK, "tcmalloc"),
        medians("Stock's trainer CPU, ms a batch", "cpu_ms", STOCK),
        medians("shmpool's", "cpu_ms", SHMPOOL),
    ],
    ("pipelines", "Median footprint, MiB"): by_source("median_mib", (*PAIR, "tcmalloc")),
    ("jobs", "Job"): [medians("Stock, s", "seconds", STOCK), gain("Speed, times stock", "seconds")],
    ("jobs", "CPU time"): [gain("Stock's over shmpool's", "cpu_seconds")],
    ("transport", "Workload"): [
        *speeds("batches", "num_workers=0"),
        times_stock("restarted", "shmpool, with new workers each epoch"),
    ],
    ("restarts", "With new workers each epoch"): speeds("batches"),
    ("scaling", "Workload"): speeds("batches"),
    ("rss", "With 16 workers"): [
        medians("Summed RSS, MiB: stock, shmpool", "peak_rss_mib", *PAIR),
        FOOTPRINTS,
    ],
    ("queues", "Workload"): [
        *speeds("messages"),
        times_stock("ring", "Unsafe ring"),
        times_stock("dejaq"),
    ],
    ("starts", "Job"): [
        medians("Stock, s", "seconds", STOCK),
        medians("shmpool, s", "seconds", SHMPOOL),
        gain("Times stock", "seconds"),
        medians("First batch, s: stock, shmpool", "first_seconds", *PAIR),
        FOOTPRINTS,
    ],
    ("growth", "Growth in MiB, and in copies of the dataset"): [
        medians("Dataset, MiB", "dataset_mib", STOCK),
        *map(growth, REMEDIES),
    ],
    ("growth", "Samples a second"): by_source("per_s", REMEDIES),
    ("growth", "Workers' CPU time, µs a sample"): by_source("worker_cpu_us", REMEDIES),
    ("diagnostics", "Job"): [
        ("Cost, of the loop's time", cost_of_diagnostics),
        medians("Slowest `next()`, ms", "slowest_with_ms", SHMPOOL),
        medians("Without diagnostics", "slowest_without_ms", SHMPOOL),
        medians("On stock", "slowest_stock_ms", SHMPOOL),
    ],
    ("gpu", "Training"): [
        ("Device", lambda row: row.values(SHMPOOL, "device")[0]),
        *speeds("steps"),
        medians("Waited for data, % of the time: stock, shmpool", "waited_percent", *PAIR),
        medians("Pin thread's CPU, ms a step", "pin_ms", *PAIR),
        medians("The pinning copy, % of that", "copy_percent", *PAIR),
    ],
}


def against(build: str) -> list[Column]:
    """The columns that show whether this build is slower or larger than another."""

    def speed(row: Row) -> str:
        ratios = [1 / each for each in row.paired("per_s", build, SHMPOOL)]
        return spread(ratios or row.paired("seconds", build, SHMPOOL))

    footprints = medians(f"Peak footprint, MiB: {build}, shmpool", PEAK, build, SHMPOOL)
    return [(f"Speed, times {build}'s", speed), footprints]


def table(first: str, columns: Sequence[Column], rows: Iterable[Row]) -> str:
    def cell(column: Column, row: Row) -> str:
        try:
            return column[1](row)
        except (KeyError, statistics.StatisticsError):  # That source or figure was not measured.
            return ""

    body = [[row.title, *(cell(column, row) for column in columns)] for row in rows]
    lines = [[first, *(head for head, _ in columns)], ["---"] * (len(columns) + 1)]
    lines += [cells for cells in body if any(cells[1:])]
    filled = [column for column in zip(*lines, strict=True) if any(column[2:])]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*filled, strict=True))


def tables(results: Results) -> str:
    parts = []
    for suite, rows in results.items():
        builds = sorted({build for row in rows.values() for build in row.other_builds})
        layouts = [(first, columns) for (name, first), columns in TABLES.items() if name == suite]
        layouts += [(f"Against {build}", against(build)) for build in builds]
        parts += [f"### {suite}", *dict.fromkeys(f"{row.machine}." for row in rows.values())]
        parts += [table(first, columns, rows.values()) for first, columns in layouts]
    return "\n\n".join(filter(None, parts)) + "\n"


LEGEND = {
    SHMPOOL: ("shmpool", "#0b62a4"),
    "tcmalloc": ("stock with tcmalloc", "#e69f00"),
    "jemalloc": ("stock with jemalloc", "#f3d08a"),
    "THP": ("stock with THP_MEM_ALLOC_ENABLE=1", "#999999"),
    STOCK: ("stock", "#333333"),
    "gc.freeze": ("stock with gc.freeze()", "#e69f00"),
    "SharedList": ("rewritten with SharedList", "#009e73"),
}


def charts(results: Results, folder: Path) -> None:
    if rows := [row for row in results.get("pipelines", {}).values() if STOCK in row.together]:
        chart(folder / "chart.svg", draw_speeds, rows)
    for name, row in results.get("growth", {}).items():
        chart(folder / f"growth-{name}.svg", draw_memory, row)


def chart(path: Path, draw: Callable[[Any, Any], None], data: Any) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    draw(axes, data)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=4, fontsize=8)
    figure.savefig(path, metadata={"Date": None})


def draw_speeds(axes: Any, rows: list[Row]) -> None:
    sources = [each for each in LEGEND if each != STOCK and any(each in r.together for r in rows)]
    for place, source in enumerate(sources):
        height, (label, colour) = 0.8 / len(sources), LEGEND[source]
        bars = {
            number - 0.4 + height * (place + 0.5): statistics.median(row.multiples(source))
            for number, row in enumerate(rows)
            if source in row.together
        }
        drawn = axes.barh([*bars], [*bars.values()], height=height, color=colour, label=label)
        axes.bar_label(drawn, fmt="%.1f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set_xlabel("Batches a second, as a multiple of stock torch")
    axes.invert_yaxis()


def draw_memory(axes: Any, row: Row) -> None:
    for source in filter(row.together.__contains__, REMEDIES):
        label, colour = LEGEND[source]
        points = over_time(row.together[source][source][0])
        axes.plot(*zip(*points, strict=True), color=colour, label=label)
    axes.set_title(row.title[0].upper() + row.title[1:], fontsize=10)
    axes.set_xlabel("Seconds since eight workers were forked")
    axes.set_ylabel("The job's private and shared memory, MiB")
    axes.set_ylim(bottom=0)
