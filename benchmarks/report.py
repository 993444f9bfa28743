"""Draws the Markdown tables and the charts from saved results."""

import contextlib
import dataclasses
import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from suite import NO_CACHE, PAIR, PEERS, REMEDIES, SHMPOOL, STOCK, Figures

PEAK = "peak_footprint_mib"
BLUE, ORANGE = "#0b62a4", "#e69f00"
NAMES = {
    STOCK: "Stock",
    "file_system": "`file_system`",
    "spdl": "SPDL",
    "grain": "Grain",
    "ring": "Unsafe ring",
    "num_workers=0": "`num_workers=0`",
    "gc.freeze": "`gc.freeze()`",
    "share": "`share`",
    "THP": "Huge pages",
    NO_CACHE: "shmpool, no cache",
}


@dataclasses.dataclass
class Row:
    """For each source of a workload, its rounds and those of the sources that ran beside it."""

    title: str
    place: int
    target: float
    machine: str = ""
    together: dict[str, dict[str, list[Figures]]] = dataclasses.field(default_factory=dict)
    other_builds: set[str] = dataclasses.field(default_factory=set)

    def values(self, source: str, figure: str, beside: str = SHMPOOL) -> list[Any]:
        """A figure in each round, if possible from the run that measured the source `beside`."""
        runs = self.together.get(beside, {}).get(source) or self.together[source][source]
        return [run[figure] for run in runs if figure in run]

    def median(self, source: str, figure: str, beside: str = SHMPOOL) -> float:
        return float(statistics.median(self.values(source, figure, beside)))

    def multiples(self, source: str) -> list[float]:
        stock = self.median(STOCK, "per_s", beside=source)
        return [each / stock for each in self.values(source, "per_s", beside=source)]

    def paired(self, figure: str, above: str, below: str) -> list[float]:
        """Each round is set against its neighbour, for gains that are small beside the drift."""
        beside = below if above == STOCK else above
        firsts, seconds = (self.values(source, figure, beside) for source in (above, below))
        return [first / second for first, second in zip(firsts, seconds, strict=False)]

    def fastest(self, sources: Sequence[str]) -> str:
        measured = filter(self.together.__contains__, sources)
        return max(measured, key=lambda source: self.median(source, "per_s"))

    def lead(self, rivals: Sequence[str]) -> float:
        """shmpool's speed, as a multiple of the fastest rival's."""
        return self.median(SHMPOOL, "per_s") / self.median(self.fastest(rivals), "per_s")

    def cpu_over_peers(self) -> float:
        peers = filter(self.together.__contains__, PEERS)
        return self.median(SHMPOOL, "cpu_ms") / min(self.median(each, "cpu_ms") for each in peers)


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
            row = rows.setdefault(run["workload"], Row(run["title"], run["place"], run["target"]))
            row.together[run["source"]], row.machine = group, saved["machine"]
            row.other_builds.update(group.keys() & saved["beside"])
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


def times_stock(source: str) -> Column:
    return name_of(source), lambda row: spread(row.multiples(source))


def speeds(unit: str, *others: str) -> list[Column]:
    stock: Column = f"Stock, {unit}/s", lambda row: spread(row.values(STOCK, "per_s"))
    return [stock, *map(times_stock, (SHMPOOL, *others))]


def by_source(figure: str, sources: Sequence[str]) -> list[Column]:
    return [medians(name_of(source), figure, source) for source in sources]


def rate_and_cpu(source: str) -> Column:
    def cell(row: Row) -> str:
        return f"{short(row.median(source, 'per_s'))} ({row.median(source, 'cpu_ms'):.2f})"

    return name_of(source), cell


def lead(head: str, rivals: Sequence[str]) -> Column:
    return head, lambda row: f"{row.lead(rivals):.2f} ({name_of(row.fastest(rivals))})"


def name_of(source: str) -> str:
    return NAMES.get(source, source)


def many_over_two(row: Row, source: str = SHMPOOL) -> list[float]:
    many, two = (row.values(source, f"cpu_ms_{workers}") for workers in (64, 2))
    return [first / second for first, second in zip(many, two, strict=True)]


def gain(head: str, figure: str) -> Column:
    return head, lambda row: spread(row.paired(figure, STOCK, SHMPOOL))


def growth(source: str) -> Column:
    def cell(row: Row) -> str:
        added = row.median(source, "added_mib")
        return f"{added:.0f} ({added / row.median(source, 'dataset_mib'):.2f})"

    return name_of(source), cell


def cost_of_diagnostics(row: Row) -> str:
    cost, error = (row.median(SHMPOOL, figure) for figure in ("cost_percent", "error_percent"))
    return f"{cost:.1f}% \N{PLUS-MINUS SIGN} {error:.1f}%"


FOOTPRINTS = medians("Peak footprint, MiB: stock, shmpool", PEAK, *PAIR)
GROWERS = {STOCK: "#333333", "gc.freeze": ORANGE, "share": BLUE}
ALLOCATORS = (STOCK, *REMEDIES)
# The columns of each table, by its suite and its first heading. Empty ones are not drawn.
TABLES: dict[tuple[str, str], list[Column]] = {
    ("pipelines", "Pipeline"): [
        *speeds("batches", *REMEDIES, NO_CACHE),
        lead("shmpool over the best of stock", ALLOCATORS),
        medians("Trainer's CPU, ms a batch: stock, shmpool", "cpu_ms", *PAIR),
    ],
    ("footprints", "Peak footprint, MiB"): by_source(PEAK, (*PAIR, "tcmalloc", NO_CACHE)),
    ("jobs", "Job"): [medians("Stock, s", "seconds", STOCK), gain("Speed, times stock", "seconds")],
    ("transport", "Batches/s (trainer's CPU, ms a batch)"): [
        *map(rate_and_cpu, (SHMPOOL, *PEERS, "ring", "num_workers=0")),
    ],
    ("transport", "shmpool beside its peers"): [
        ("Batches/s", lambda row: spread(row.values(SHMPOOL, "per_s"))),
        lead("Times the fastest peer", PEERS),
        ("Trainer's CPU, times the lowest peer's", lambda row: f"{row.cpu_over_peers():.2f}"),
    ],
    ("sleepers", "Trainer's CPU, ms a batch"): [
        medians("2 workers: stock, shmpool", "cpu_ms_2", *PAIR),
        medians("64 workers: stock, shmpool", "cpu_ms_64", *PAIR),
        ("Stock, 64 over 2", lambda row: spread(many_over_two(row, STOCK))),
        ("shmpool, 64 over 2", lambda row: spread(many_over_two(row))),
    ],
    ("restarts", "With new workers each epoch"): speeds("batches"),
    ("scaling", "Workload"): speeds("batches"),
    ("rss", "With 16 workers"): [
        medians("Summed RSS, MiB: stock, shmpool", "peak_rss_mib", *PAIR),
        FOOTPRINTS,
    ],
    ("queues", "Workload"): speeds("messages", "ring", "dejaq"),
    ("starts", "Job"): [
        medians("Stock, s", "seconds", STOCK),
        medians("shmpool, s", "seconds", SHMPOOL),
        gain("Times stock", "seconds"),
        medians("First batch, s: stock, shmpool", "first_seconds", *PAIR),
        FOOTPRINTS,
    ],
    ("growth", "Added by the workers, MiB (copies of the dataset)"): [
        medians("Dataset, MiB", "dataset_mib", "share"),
        *map(growth, GROWERS),
        medians("Freed by `share` before that, MiB", "saved_mib", "share"),
    ],
    ("share", "The cost of `share`"): [
        medians("MiB converted a second", "converted_mib_per_s", "share"),
        medians("Peak memory, times the dataset's", "peak_ratio", "share"),
        medians("Reading an item, µs", "read_us", "share"),
        medians("Speed with samples of 1 ms, times stock", "speed_ratio", "share"),
    ],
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
        except (KeyError, ValueError):  # That source or figure was not measured.
            return ""

    body = [[row.title, *(cell(column, row) for column in columns)] for row in rows]
    lines = [[first, *(head for head, _ in columns)], ["---"] * (len(columns) + 1)]
    lines += [cells for cells in body if any(cells[1:])]
    filled = [column for column in zip(*lines, strict=True) if any(column[2:])]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*filled, strict=True))


def section(suite: str, rows: dict[str, Row]) -> str:
    builds = sorted({build for row in rows.values() for build in row.other_builds})
    layouts = [(first, columns) for (name, first), columns in TABLES.items() if name == suite]
    layouts += [(f"Against {build}", against(build)) for build in builds]
    drawn = (table(first, columns, rows.values()) for first, columns in layouts)
    return "\n\n".join(filter(None, drawn))


def sections(results: Results) -> dict[str, str]:
    suites: dict[str, list[str]] = {}
    for suite, rows in results.items():
        for machine in {row.machine for row in rows.values()}:
            suites.setdefault(machine, []).append(f"`{suite}`")
    machines = [f"- {machine}: {', '.join(names)}." for machine, names in suites.items()]
    parts = {"machines": "\n".join(machines)}
    parts |= {suite: section(suite, rows) for suite, rows in results.items()}
    return parts | {"targets": targets(results)}


def tables(results: Results) -> str:
    return "\n".join(f"### {name}\n\n{text}\n" for name, text in sections(results).items() if text)


def publish(results: Results, docs: Path) -> None:
    """Fill in what stands between `<!-- NAME -->` and `<!-- end -->`, and draw the charts."""
    parts = sections(results)

    def filled(match: re.Match[str]) -> str:
        if not parts.get(match[1]):
            print(f"There are no results for {match[1]}, so its part of the docs stays as it is.")
            return match[0]
        return f"<!-- {match[1]} -->\n\n{parts[match[1]]}\n\n<!-- end -->"

    for page in docs.rglob("benchmarks.md"):
        page.write_text(re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", filled, page.read_text()))
    charts(results, docs)


class Target(NamedTuple):
    suite: str
    text: str
    figure: Callable[[Row], float]
    most: float = 0  # Without it, the figure must reach the row's own target.


def job_speed(row: Row) -> float:
    return statistics.median(row.paired("seconds", STOCK, SHMPOOL))


TARGETS = [
    Target("transport", "Transport, times the fastest peer", lambda row: row.lead(PEERS)),
    Target("transport", "Trainer's CPU, times the lowest peer's", Row.cpu_over_peers, 1.15),
    Target(
        "sleepers",
        "Trainer's CPU with 64 workers, times that with 2",
        lambda row: statistics.median(many_over_two(row)),
        1.2,
    ),
    Target("pipelines", "Pipelines, times the best of stock", lambda row: row.lead(ALLOCATORS)),
    Target("queues", "Pipes and queues, times stock", lambda row: row.lead([STOCK])),
    Target("jobs", "Whole jobs, times stock", job_speed),
]


def targets(results: Results) -> str:
    lines = []
    for target in TARGETS:
        found: dict[float, dict[str, float]] = {}  # The rows' figures, by their bound.
        for row in results.get(target.suite, {}).values():
            with contextlib.suppress(KeyError, ValueError):  # A source was not measured.
                if row.target:
                    figure = target.figure(row)
                    found.setdefault(target.most or row.target, {})[row.title] = figure
        for bound, figures in found.items():
            misses = [
                f"{title}: {figure:.2f}"
                for title, figure in figures.items()
                if (figure > bound if target.most else figure < bound)
            ]
            aim = f"at {'most' if target.most else 'least'} {bound:g}"
            met = f"{len(figures) - len(misses)} of {len(figures)}"
            lines.append(f"| {target.text} | {aim} | {met} | {'; '.join(misses) or 'None'} |")
    head = ["| Figure | Target | Rows that meet it | Rows that miss it |", "| --- " * 4 + "|"]
    return "\n".join(head + lines) if lines else ""


# The suites in the chart of speeds, each with its heading and with shmpool's rivals.
PANELS = {
    "pipelines": ("Pipelines, beside stock with its best allocator", ALLOCATORS),
    "transport": ("Transport alone, beside the fastest peer", PEERS),
}


def charts(results: Results, folder: Path) -> None:
    def complete(suite: str) -> list[Row]:
        rows = results.get(suite, {}).values()
        return [row for row in rows if row.target and set(PAIR) <= set(row.together)]

    if panels := {suite: rows for suite in PANELS if (rows := complete(suite))}:
        chart(folder / "chart.svg", draw_speeds, panels)
    if "growth" in results:
        chart(folder / "growth.svg", draw_memory, results["growth"])


def chart(path: Path, draw: Callable[[Any, Any], None], data: Any) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shmpool"})
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    draw(figure, data)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def draw_speeds(figure: Any, panels: dict[str, list[Row]]) -> None:
    figure.set_figheight(3.3 * len(panels))
    for number, (suite, rows) in enumerate(panels.items(), 1):
        axes, (title, rivals) = figure.add_subplot(len(panels), 1, number), PANELS[suite]
        for place, row in enumerate(rows):
            for source, at, colour in (SHMPOOL, -0.2, BLUE), (row.fastest(rivals), 0.2, ORANGE):
                multiple = statistics.median(row.multiples(source))
                bar = axes.barh(place + at, multiple, height=0.4, color=colour)
                label = f"{multiple:.1f}  {name_of(source).strip('`')}"
                axes.bar_label(bar, [label], padding=3, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, fontsize=10)
        axes.set_yticks(range(len(rows)), [row.title for row in rows], fontsize=8)
        axes.margins(x=0.14, y=0.02)
        axes.invert_yaxis()
    axes.set_xlabel("Batches a second, as a multiple of stock torch")


def draw_memory(figure: Any, rows: dict[str, Row]) -> None:
    """A row's name ends with its start method, and so does its title."""
    titles = [*dict.fromkeys(row.title.rpartition(", ")[0] for row in rows.values())]
    methods = ("fork", "forkserver")
    panels = dict(zip(methods, figure.subplots(1, 2, sharex=True, sharey=True), strict=True))
    bars = {}
    for name, row in rows.items():
        axes, place = panels[name.rpartition("-")[2]], titles.index(row.title.rpartition(", ")[0])
        for offset, (source, colour) in enumerate(GROWERS.items(), -1):
            if source in row.together:
                size = row.median(source, "base_mib") + row.median(source, "added_mib")
                bars[source] = axes.barh(place + 0.28 * offset, size, height=0.28, color=colour)
                axes.bar_label(bars[source], fmt="%.0f", padding=3, fontsize=7)
    for method, axes in panels.items():
        axes.set_title(method, fontsize=10)
        axes.set_yticks(range(len(titles)), [each.replace("`", "") for each in titles], fontsize=8)
        axes.margins(x=0.14)
    axes.invert_yaxis()
    figure.supxlabel("The job's memory after three epochs with eight workers, MiB", fontsize=10)
    labels = [name_of(source).strip("`") for source in bars]
    figure.legend(bars.values(), labels, frameon=False, loc="outside upper center", ncols=3)
