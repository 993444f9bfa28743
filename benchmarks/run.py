"""Run the comparisons, and write their JSON, tables and chart."""

import argparse
import functools
import importlib.metadata
import json
import os
import platform
import warnings
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

import holds
import report
import workloads
from measure import Case, isolated, measure
from sources import SOURCES

PAIR = ("shmpool", "file_descriptor")


def headline() -> list[Case]:
    cases = []
    for name, workload in workloads.HEADLINE.items():
        sources = PAIR if name == "empty45" else SOURCES
        cases += [Case(workload, source) for source in sources]
        sources = PAIR if name == "empty45" else (*PAIR, "file_system", "unsafe ring")
        cases += [Case(workload, source, persistent=False) for source in sources]
    return cases


def scaling() -> list[Case]:
    sized = [workloads.of_size(1 << power) for power in (10, 15, 20, 25, 30)]
    wide = [workloads.of_tensors(count) for count in (1, 10, 100, 1000)]
    cases = [Case(workload, source) for workload in sized + wide for source in PAIR]
    images = workloads.HEADLINE["uint8"]
    return cases + [Case(images, source, count) for count in (1, 2, 4, 8, 16) for source in PAIR]


def jpeg() -> list[Case]:
    return [Case(workloads.JPEG, source) for source in (*PAIR, "file_system", "unsafe ring")]


SUITES = {"headline": headline, "scaling": scaling, "jpeg": jpeg}


def compare(suite: str, rounds: int, seconds: float) -> list[dict[str, Any]]:
    cases = SUITES[suite]()
    runs: dict[Case, list[dict[str, float]]] = {case: [] for case in cases}
    # Sources alternate, and every other round goes backwards, so drift falls on all alike.
    order = [case for number in range(rounds) for case in cases[:: -1 if number % 2 else 1]]
    for case in tqdm(order, desc=suite):
        runs[case].append(isolated(functools.partial(measure, case, seconds)))
    return [
        case._asdict() | {"workload": case.workload.title, "runs": runs[case]} for case in cases
    ]


def machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return {
        "processor": models[0] if models else platform.machine(),
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "linux": platform.release().partition("-")[0],
        "python": platform.python_version(),
    } | {name: importlib.metadata.version(name) for name in ("torch", "numpy", "spdl")}


def main() -> None:
    names = [*SUITES, "holds"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="least time for a measurement")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    tqdm.monitor_interval = 0  # no thread, since this process forks
    results: dict[str, Any] = {"machine": machine()}
    for suite in arguments.suites:
        if suite == "holds":
            results[suite] = [holds.measure(count) for count in tqdm(holds.COUNTS, desc=suite)]
        else:
            results[suite] = compare(suite, arguments.rounds, arguments.seconds)
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
    tables = report.tables(results)
    (arguments.out / "results.md").write_text(tables)
    if "headline" in results:
        report.chart(results, arguments.out / "chart.svg")
    print(f"{tables}\nWritten to {arguments.out}")


if __name__ == "__main__":
    main()
