"""Starts, alternates, samples and records every case."""

import contextlib
import ctypes.util
import functools
import importlib
import importlib.util
import json
import multiprocessing
import os
import platform
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

import report
from measure import READY, Memory
from suite import NO_CACHE, SHMPOOL, STOCK, Figures, Suite, Workload

HERE = Path(__file__).resolve().parent
TIMEOUT = 300  # Seconds after which a case counts as hung.
# The module in suites/ that holds each suite.
SUITES = {
    **dict.fromkeys(("transport", "sleepers", "restarts", "scaling", "rss"), "transport"),
    **dict.fromkeys(("pipelines", "footprints"), "pipelines"),
    **{name: name for name in ("queues", "jobs", "starts", "diagnostics", "gpu")},
    **dict.fromkeys(("growth", "share"), "growth"),
}
ON_REQUEST = ("restarts", "scaling", "rss", "gpu")
# The sources that are other libraries, and the module that each needs.
LIBRARIES = {"spdl": "spdl.pipeline", "grain": "grain", "dejaq": "dejaq"}


class Source(NamedTuple):
    name: str
    acts_as: str  # What the workload is told.
    python: str = sys.executable
    variables: tuple[tuple[str, str], ...] = ()
    modules: tuple[str, ...] = ()  # Only this source's interpreter imports them.

    def environment(self, **more: str) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        quiet = "ignore:This DataLoader will create"
        common = {"PYTHONPATH": path, "PYTHONWARNINGS": quiet, "GLOO_SOCKET_IFNAME": "lo"}
        # An installed package has its bytecode, so no timing should include compiling it.
        common["PYTHONDONTWRITEBYTECODE"] = ""
        return os.environ | common | dict(self.variables) | more


def load(name: str) -> Suite:
    suite: Suite = importlib.import_module(f"suites.{SUITES[name]}").SUITES[name]
    return suite


@functools.cache
def source_named(name: str) -> Source | None:
    """Stock's usual remedies are stock in an interpreter that was started another way."""
    libraries = {"jemalloc": "jemalloc", "tcmalloc": "tcmalloc_minimal"}
    if name == "THP":
        return Source(name, STOCK, variables=(("THP_MEM_ALLOC_ENABLE", "1"),))
    if name == NO_CACHE:
        return Source(name, SHMPOOL, variables=(("SHMPOOL_WORKER_CACHE", "0"),))
    if name in LIBRARIES:
        if installed(LIBRARIES[name]):
            return Source(name, name, modules=(LIBRARIES[name],))
        print(f"Leaving out {name}, which is not installed.", flush=True)
        return None
    if name not in libraries:
        return Source(name, name)
    if path := ctypes.util.find_library(libraries[name]):
        return Source(name, STOCK, variables=(("LD_PRELOAD", path),))
    print(f"Leaving out {name}, since lib{libraries[name]} is not installed.", flush=True)
    return None


class Run:
    """One call of run.py, with a JSON file that is written again after every measurement.

    If the file exists, the rounds that it holds are not measured again.
    """

    def __init__(self, path: Path, wanted: Callable[[str], bool], beside: dict[str, str]) -> None:
        self.path, self.wanted, self.beside = path, wanted, beside
        self.results: dict[str, Any] = {"machine": machine(), "beside": list(beside), "runs": []}
        if path.exists():
            self.results["runs"] = json.loads(path.read_text())["runs"]
        self.failed: list[str] = []

    def sources(self, workload: Workload) -> list[Source]:
        sources = [*filter(None, map(source_named, filter(self.wanted, workload.sources)))]
        if SHMPOOL in workload.sources:
            # Another build comes right after this one, so that the two are neighbours in time.
            place = sum(source.name in (STOCK, SHMPOOL) for source in sources)
            sources[place:place] = [Source(name, SHMPOOL, at) for name, at in self.beside.items()]
        return sources

    def suite(self, name: str, suite: Suite, workloads: Sequence[Workload]) -> None:
        with contextlib.closing(Interpreters(name)) as interpreters:
            for workload in workloads:
                if missing := [each for each in workload.needs if not installed(each)]:
                    print(f"Leaving out {workload.name}, which needs {missing[0]}.", flush=True)
                    continue
                sources = self.sources(workload)
                for number in range(suite.rounds):
                    due = [each for each in sources if self.done(name, workload, each) <= number]
                    # Every other round goes backwards, so that drift falls on all sources alike.
                    due = due[:: -1 if number % 2 else 1]
                    for source in self.round(interpreters, suite, workload, due):
                        sources.remove(source)

    def done(self, suite: str, workload: Workload, source: Source) -> int:
        cases = [(run["suite"], run["workload"], run["source"]) for run in self.results["runs"]]
        return cases.count((suite, workload.name, source.name))

    def round(
        self, forks: "Interpreters", suite: Suite, workload: Workload, sources: list[Source]
    ) -> list[Source]:
        """Measure each source once, and return those that failed."""
        failed, began = [], time.monotonic()
        with contextlib.ExitStack() as stack:

            def start(source: Source) -> psutil.Popen:
                return stack.enter_context(program(source, workload, suite.seconds))

            waiting = {source: start(source) for source in sources if suite.prepare_together}
            for job in waiting.values():
                wait_until_ready(job)
            for source in sources:
                label = f"{forks.suite} {workload.name} {source.name}"
                try:
                    if callable(workload.measure):
                        figures = forks.call(source, workload.name, suite.seconds)
                    else:
                        figures = finish(waiting.get(source) or start(source), suite.sampling)
                except ChildProcessError as error:
                    print(f"{label}: FAILED: {error}", flush=True)
                    self.failed.append(label)
                    failed.append(source)
                    continue
                took, began = time.monotonic() - began, time.monotonic()
                print(f"{label}: {report.line(figures)} [{took:.1f} s]", flush=True)
                row = {"suite": forks.suite, "workload": workload.name, "title": workload.title}
                row |= {"place": suite.workloads.index(workload), "target": workload.target}
                self.save(row | {"source": source.name} | figures)
        return failed

    def save(self, run: Figures) -> None:
        self.results["runs"].append(run)
        unfinished = self.path.with_suffix(".unfinished")
        unfinished.write_text(json.dumps(self.results))
        unfinished.replace(self.path)


def installed(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else platform.machine()},"
        f" {psutil.virtual_memory().total / 2**30:.0f} GiB,"
        f" Linux {platform.release().partition('-')[0]}, {' '.join(platform.libc_ver())},"
        f" Python {platform.python_version()}, torch {torch.__version__}, NumPy {np.__version__}"
    )


def kill_tree(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


@contextlib.contextmanager
def supervised(process: psutil.Process) -> Iterator[None]:
    """End a case's processes if it hangs, or if the run is interrupted."""
    timer = threading.Timer(TIMEOUT, kill_tree, [process])
    timer.start()
    try:
        yield
    except BaseException:
        kill_tree(process)
        raise
    finally:
        timer.cancel()


@contextlib.contextmanager
def program(source: Source, workload: Workload, seconds: float) -> Iterator[psutil.Popen]:
    assert isinstance(workload.measure, list)
    command = [source.python, *workload.measure, workload.name, source.acts_as, str(seconds)]
    environment = source.environment(SHMPOOL=str(int(source.acts_as == SHMPOOL)))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with psutil.Popen(command, cwd=HERE / "suites", env=environment, **pipes) as job:
        try:
            yield job
        finally:
            kill_tree(job)


def wait_until_ready(job: psutil.Popen) -> None:
    with supervised(job):
        while job.stdout.readline() not in (READY, b""):
            pass


def finish(job: psutil.Popen, sampling: float) -> Figures:
    """A program that announces no `seconds` is timed from its `began` to its process's end."""
    memory = Memory(job.pid)
    with supervised(job), memory.sampling(sampling) if sampling else contextlib.nullcontext():
        output, ended = job.communicate()[0], time.monotonic()
    if job.returncode != 0:
        raise ChildProcessError(f"the program ended with status {job.returncode}")
    ranks = [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]
    began = min(rank.pop("began") for rank in ranks)
    figures: Figures = {"seconds": ended - began} | ranks[0]
    return figures | memory.peaks() if sampling else figures


class Interpreters:
    """Interpreters that have imported one suite, and call each of its functions in a new fork."""

    def __init__(self, suite: str) -> None:
        self.suite = suite
        self.running: dict[object, tuple[psutil.Popen, Connection]] = {}

    def call(self, source: Source, workload: str, seconds: float) -> Figures:
        key = source.python, source.variables, source.modules
        if key not in self.running:
            mine, theirs = multiprocessing.Pipe()
            command = [source.python, HERE / "server.py", self.suite, str(theirs.fileno())]
            environment = source.environment(SHMPOOL="0")
            with theirs:
                process = psutil.Popen(command, env=environment, pass_fds=[theirs.fileno()])
            self.running[key] = process, mine
        process, connection = self.running[key]
        try:
            with supervised(process):
                connection.send((workload, source.acts_as, seconds, source.modules))
                figures: Figures = connection.recv()
        except (EOFError, ConnectionError):
            del self.running[key]
            raise ChildProcessError(f"its interpreter ended with status {process.wait()}") from None
        return figures

    def close(self) -> None:
        for process, connection in self.running.values():
            connection.close()
            process.wait()
