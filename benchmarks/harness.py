"""Starts, alternates, samples and records every case."""

import contextlib
import ctypes.util
import functools
import gc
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
from measure import Memory, cpu_seconds, isolated
from suite import SHMPOOL, STOCK, Figures, Suite, Workload

HERE = Path(__file__).resolve().parent
TIMEOUT = 300  # Seconds after which a case counts as hung.
# The module in suites/ that holds each suite.
SUITES = {
    **{name: name for name in ("queues", "pipelines", "jobs", "starts", "growth", "diagnostics")},
    **dict.fromkeys(("transport", "restarts", "scaling", "rss"), "transport"),
    "gpu": "gpu",
}


class Source(NamedTuple):
    name: str
    acts_as: str  # What the workload is told.
    python: str = sys.executable
    variables: tuple[tuple[str, str], ...] = ()

    def environment(self, **more: str) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        quiet = "ignore:This DataLoader will create"
        common = {"PYTHONPATH": path, "PYTHONWARNINGS": quiet, "GLOO_SOCKET_IFNAME": "lo"}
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
    if name not in libraries:
        return Source(name, name)
    if path := ctypes.util.find_library(libraries[name]):
        return Source(name, STOCK, variables=(("LD_PRELOAD", path),))
    print(f"Leaving out {name}, since lib{libraries[name]} is not installed.", flush=True)
    return None


class Run:
    """One call of run.py, with a JSON file that is written again after every measurement."""

    def __init__(self, path: Path, wanted: Callable[[str], bool], beside: dict[str, str]) -> None:
        self.path, self.wanted, self.beside = path, wanted, beside
        self.results: dict[str, Any] = {"machine": machine(), "beside": list(beside), "runs": []}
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
                    # Every other round goes backwards, so that drift falls on all sources alike.
                    for source in sources[:: -1 if number % 2 else 1]:
                        if number and source.name in suite.once:
                            continue
                        if not self.case(interpreters, suite, workload, source, number):
                            sources.remove(source)

    def case(
        self, forks: "Interpreters", suite: Suite, workload: Workload, source: Source, number: int
    ) -> bool:
        """Measure one round of one case, and return whether that worked."""
        label, began = f"{forks.suite} {workload.name} {source.name}", time.monotonic()
        try:
            if isinstance(workload.measure, list):
                arguments = [*workload.measure, workload.name, source.acts_as, str(suite.seconds)]
                figures = run_program(source, arguments, 0 if number else suite.sampling)
            else:
                figures = forks.call(source, workload.name, suite.seconds)
        except ChildProcessError as error:
            print(f"{label}: FAILED: {error}", flush=True)
            self.failed.append(label)
            return False
        print(f"{label}: {report.line(figures)} [{time.monotonic() - began:.1f} s]", flush=True)
        row = {"suite": forks.suite, "workload": workload.name, "title": workload.title}
        place = suite.workloads.index(workload)
        self.results["runs"].append(row | {"place": place, "source": source.name} | figures)
        unfinished = self.path.with_suffix(".unfinished")
        unfinished.write_text(json.dumps(self.results))
        unfinished.replace(self.path)
        return True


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


def run_program(source: Source, arguments: list[str], sampling: float) -> Figures:
    """A program that announces no `seconds` is timed from its `began` to its process's end."""
    environment = source.environment(SHMPOOL=str(int(source.acts_as == SHMPOOL)))
    command, cpu_before = [source.python, *arguments], cpu_seconds()
    with psutil.Popen(command, cwd=HERE / "suites", env=environment, stdout=subprocess.PIPE) as job:
        memory = Memory(job.pid)
        with supervised(job), memory.sampling(sampling) if sampling else contextlib.nullcontext():
            output, ended = job.communicate()[0], time.monotonic()
    if job.returncode != 0:
        raise ChildProcessError(f"the program ended with status {job.returncode}")
    ranks = [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]
    began = min(rank.pop("began") for rank in ranks)
    figures: Figures = {"seconds": ended - began} | ranks[0]
    if figures.pop("cpu_before", None):
        spent = sum(rank["cpu_before"] for rank in ranks)
        figures["cpu_seconds"] = cpu_seconds() - cpu_before - spent
    if sampling:
        timeline = [(round(at - began, 2), round(size, 1)) for at, size in memory.timeline]
        figures |= memory.peaks() | {"timeline": timeline}
    return figures


class Interpreters:
    """Interpreters that have imported one suite, and call each of its functions in a new fork."""

    def __init__(self, suite: str) -> None:
        self.suite = suite
        self.running: dict[object, tuple[psutil.Popen, Connection]] = {}

    def call(self, source: Source, workload: str, seconds: float) -> Figures:
        key = source.python, source.variables
        if key not in self.running:
            mine, theirs = multiprocessing.Pipe()
            command = [source.python, __file__, self.suite, str(theirs.fileno())]
            environment = source.environment(SHMPOOL="0")
            with theirs:
                process = psutil.Popen(command, env=environment, pass_fds=[theirs.fileno()])
            self.running[key] = process, mine
        process, connection = self.running[key]
        try:
            with supervised(process):
                connection.send((workload, source.acts_as, seconds))
                figures: Figures = connection.recv()
        except (EOFError, ConnectionError):
            del self.running[key]
            raise ChildProcessError(f"its interpreter ended with status {process.wait()}") from None
        return figures

    def close(self) -> None:
        for process, connection in self.running.values():
            connection.close()
            process.wait()


def serve(suite: str, connection: Connection) -> None:
    workloads = {workload.name: workload for workload in load(suite).workloads}
    multiprocessing.set_start_method("fork")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    while True:
        try:
            name, source, seconds = connection.recv()
        except EOFError:
            os._exit(0)  # Tearing torch down would only keep the next suite waiting.
        measure = workloads[name].measure
        assert callable(measure)
        for module in workloads[name].needs:
            importlib.import_module(module)
        gc.freeze()  # A full collection of torch's own objects must not land in a timing.
        connection.send(isolated(functools.partial(measure, source, seconds)))


if __name__ == "__main__":
    serve(sys.argv[1], Connection(int(sys.argv[2])))
