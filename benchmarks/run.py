"""Run the comparisons, and write their JSON, tables and chart."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

import chart
import report
from interpreters import interpreter, remedies
from suites import ONE_ROUND, REMEDIES, STOCK, SUITES, Case

# Scripts in this folder that print their own table, each with its heading.
ALONE = {
    "holds": "Many kept tensors",
    "records": "SharedList",
    "values": "Values on pipes and queues",
    "starts": "Starting workers",
    "watching": "Diagnostics",
    "counters": "A worker's counters",
}


def compare(suite: str, cases: list[Case], rounds: int) -> list[dict[str, Any]]:
    sources = {case.source for case in cases}
    installed = remedies() if sources.intersection(REMEDIES) else {}
    cases = [case for case in cases if case.source in installed or case.source not in REMEDIES]
    runs: dict[Case, list[dict[str, float]]] = {case: [] for case in cases}
    # Sources alternate, and every other round goes backwards, so drift falls on all alike.
    order = [case for number in range(rounds) for case in cases[:: -1 if number % 2 else 1]]
    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(interpreter({}))
        special = {
            name: stack.enter_context(interpreter(variables))
            for name, variables in installed.items()
            if name in sources
        }
        for case in tqdm(order, desc=suite):
            runs[case].append(special.get(case.source, plain)(case.action))
    return [{"workload": case.title, "source": case.source, "runs": runs[case]} for case in cases]


def printed_by(script: str) -> str:
    command = [sys.executable, str(Path(__file__).with_name(f"{script}.py"))]
    environment = os.environ | {"SHMPOOL": "0"}
    return subprocess.check_output(command, env=environment, text=True).strip()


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


def parse_arguments() -> argparse.Namespace:
    cases = [case for suite in SUITES.values() for case in suite(0)]
    parser = argparse.ArgumentParser(description=__doc__)
    for option, names, note in [
        ("--suites", [*SUITES, *ALONE], ""),
        ("--workloads", [case.workload for case in cases] + list(ALONE), ""),
        ("--sources", [case.source for case in cases], f". {STOCK}, the baseline, always runs"),
    ]:
        choices = list(dict.fromkeys(names))
        text = f"any of: {', '.join(choices)}{note}"
        parser.add_argument(
            option, nargs="+", choices=choices, default=choices, metavar="NAME", help=text
        )
    parser.add_argument("--rounds", type=int, default=3, help=f"{' and '.join(ONE_ROUND)} run once")
    parser.add_argument("--seconds", type=float, default=0.8, help="least time for a measurement")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"))
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"machine": machine()}
    for suite in arguments.suites:
        if suite in ALONE:
            if suite in arguments.workloads:
                results[suite] = printed_by(suite)
        elif cases := [
            case
            for case in SUITES[suite](arguments.seconds)
            if case.workload in arguments.workloads and case.source in (STOCK, *arguments.sources)
        ]:
            results[suite] = compare(suite, cases, 1 if suite in ONE_ROUND else arguments.rounds)
        # After each suite, so that an interrupted run keeps what it has measured.
        (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
    if len(results) == 1:
        raise SystemExit("Nothing was measured: the chosen suites have none of those workloads.")
    tables = report.tables(results, ALONE)
    (arguments.out / "results.md").write_text(tables)
    if "pipelines" in results:
        chart.draw(report.grouped(results["pipelines"]), arguments.out / "chart.svg")
    print(f"{tables}\nWritten to {arguments.out}")


if __name__ == "__main__":
    main()
