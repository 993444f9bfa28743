"""The README's chart: the pipelines with shmpool, and on stock torch with each remedy."""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

from report import Group, multiples

BARS = {
    "shmpool": ("shmpool", "#0b62a4"),
    "tcmalloc": ("stock with tcmalloc", "#e69f00"),
    "jemalloc": ("stock with jemalloc", "#f3d08a"),
    "THP": ("stock with THP_MEM_ALLOC_ENABLE=1", "#999999"),
}


def draw(groups: dict[str, Group], path: Path) -> None:
    sources = [name for name in BARS if all(name in group for group in groups.values())]
    if not sources:
        return
    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(sources)
    for place, source in enumerate(sources):
        label, colour = BARS[source]
        values = [multiples(group, source)[0] for group in groups.values()]
        rows = [row - 0.4 + height * (place + 0.5) for row in range(len(groups))]
        bars = axes.barh(rows, values, height=height, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_xlabel("Batches a second, as a multiple of stock torch")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(sources), fontsize=8)
    figure.savefig(path, metadata={"Date": None})
