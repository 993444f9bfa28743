"""Measure the benchmarks, and write their JSON, tables and charts."""

import argparse
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import harness
import report
from suite import STOCK


def other_build(text: str) -> tuple[str, str]:
    name, _, command = text.partition("=")
    if not name or not (python := shutil.which(command)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name, '=' and an interpreter's path")
    return name, os.path.abspath(python)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, {"nargs": "+", "metavar": "NAME"}
    usual = [name for name in harness.SUITES if name not in harness.ON_REQUEST]
    add("--suites", **names, choices=harness.SUITES, default=usual, help=", ".join(harness.SUITES))
    add("--workloads", **names, help="only these, of those that --list shows")
    add("--sources", **names, help="only these and stock, of those that --list shows")
    add("--no-stock", action="store_true", help="take stock's figures from an earlier run")
    add(
        "--beside",
        type=other_build,
        action="append",
        default=[],
        metavar="NAME=PYTHON",
        help="one more source: the build of shmpool that another interpreter has",
    )
    add("--rounds", type=int, help="in place of each suite's own number")
    add("--seconds", type=float, help="the least time for a measurement, in place of each suite's")
    add("--out", type=Path, default=Path("build/benchmark"), help="where the results are kept")
    add("--resume", action="store_true", help="add the missing rounds to the last run in --out")
    add(
        "--publish",
        action="store_true",
        help="measure nothing, and rewrite docs/benchmarks.md's tables and the charts",
    )
    add("--list", action="store_true", help="show the workloads and sources, and measure nothing")
    add(
        "--report",
        nargs="*",
        type=Path,
        metavar="JSON",
        help="measure nothing, and draw from these files, or from all in --out; later ones win",
    )
    return parser


def measure(parser: argparse.ArgumentParser, options: argparse.Namespace) -> harness.Run:
    suites = {name: harness.load(name) for name in options.suites}
    workloads = [workload for suite in suites.values() for workload in suite.workloads]
    known = {
        "workloads": {workload.name for workload in workloads},
        "sources": {source for workload in workloads for source in workload.sources},
    }
    for kind, names in known.items():
        if unknown := set(getattr(options, kind) or ()) - names:
            parser.error(f"these suites have no {kind} {sorted(unknown)}, only {sorted(names)}")
    if taken := known["sources"].intersection(dict(options.beside)):
        parser.error(f"--beside needs a name that no source has, not {taken.pop()!r}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")

    def wanted(source: str) -> bool:
        return not options.no_stock if source == STOCK else source in (options.sources or [source])

    path = options.out / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json"
    if options.resume:
        path = max(options.out.glob("*.json"), default=path)
    run = harness.Run(path, wanted, dict(options.beside))
    given = {key: vars(options)[key] for key in ("rounds", "seconds")}
    for name, suite in suites.items():
        suite = suite._replace(**{key: value for key, value in given.items() if value is not None})
        chosen = options.workloads or known["workloads"]
        began = time.monotonic()
        run.suite(name, suite, [each for each in suite.workloads if each.name in chosen])
        print(f"The suite {name} took {time.monotonic() - began:.0f} s.", flush=True)
    return run


def main(arguments: list[str]) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.list:
        for name in options.suites:
            for each in harness.load(name).workloads:
                print(f"{name} {each.name}: {each.title} [{', '.join(each.sources)}]")
        return
    options.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The case's processes then end too.
    run = measure(parser, options) if options.report is None and not options.publish else None
    paths = options.report or sorted(options.out.glob("*.json"))
    if not paths or not all(path.is_file() for path in paths):
        sys.exit(f"There are no results in {', '.join(map(str, paths or [options.out]))}.")
    results = report.read(paths)
    if options.publish:
        report.publish(results, harness.HERE.parent / "docs")
        return
    (options.out / "results.md").write_text(report.tables(results))
    shown = {name: rows for name, rows in results.items() if not run or name in options.suites}
    print(f"\n{report.tables(shown)}", flush=True)
    if harness.installed("matplotlib"):
        report.charts(shown, options.out)
    print(f"Written to {options.out}. The charts there are drawn only if matplotlib is installed.")
    if run and run.failed:
        sys.exit(f"These cases failed: {'; '.join(run.failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
