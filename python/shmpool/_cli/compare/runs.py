"""One run of the command, on one side."""

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .processes import Job
from .records import Records, Stream, StreamId

STOCK, SHMPOOL = "stock", "shmpool"
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGPIPE)

_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 10
# Stock prints this traceback when it fails to send a batch, and then waits for that batch for ever.
_LOST_BATCH = re.compile(r'queues\.py", line \d+, in _feed')


class CompareError(Exception):
    """There is no result. `output` is the end of what the command printed."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


@dataclasses.dataclass
class Run:
    streams: dict[StreamId, Stream] = dataclasses.field(default_factory=dict)
    was_stopped: bool = False
    failure: str | None = None  # it completes the sentence "The command ..."
    output: str = ""
    was_watched: bool = False  # whether torch called the entry point in any process
    peak_memory: int = 0


@dataclasses.dataclass
class Trial:
    """The runs with one number of workers. Hashing lets workers get ahead, so those are untimed."""

    workers: int | None
    checked: dict[str, list[Run]]
    timed: dict[str, list[Run]]
    stock_failure: Run | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    command: list[str]
    side: str
    batches: int
    workers: int | None
    checks: bool


def run(plan: Plan, show_progress: Callable[[int], None]) -> Run:
    with tempfile.TemporaryDirectory(prefix="shmpool-compare-") as name:
        folder, job, result = Path(name), Job(), Run()
        records = Records(folder)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # a trainer that has all its batches waits on it
            try:
                _start(job, plan, folder)
                _follow(job, plan, records, folder / "output", result, show_progress)
            finally:
                with _uninterrupted():
                    survivors = job.kill()
                    records.read_on()
                    for scratch in records.scratch_folders():
                        shutil.rmtree(scratch, ignore_errors=True)
        result.streams, result.output = records.streams(), _tail(folder / "output", 20)
        result.was_watched = (folder / "installed").exists()
    if survivors:
        raise CompareError(f"could not end the command's processes {survivors}. End them yourself.")
    return result


def _start(job: Job, plan: Plan, folder: Path) -> None:
    told = {"batches": plan.batches, "workers": plan.workers, "checks": plan.checks}
    hash_seed = os.environ.get("PYTHONHASHSEED", "")
    environment = os.environ | {
        "SHMPOOL": "1" if plan.side == SHMPOOL else "0",
        "PYTHONHASHSEED": hash_seed if hash_seed.isdecimal() else "0",
        "_SHMPOOL_COMPARE_SIDE": plan.side,
        "_SHMPOOL_COMPARE_PLAN": json.dumps({"folder": str(folder), **told}),
    }
    try:
        job.start(plan.command, environment, folder / "output")
    except OSError as error:
        reason = "it was not found" if isinstance(error, FileNotFoundError) else error.strerror
        raise CompareError(
            f"cannot run {plan.command[0]!r}: {reason}. Give a program and its arguments, as in:"
            " shmpool compare -- python train.py"
        ) from None


def _follow(
    job: Job, plan: Plan, records: Records, output: Path, result: Run, show: Callable[[int], None]
) -> None:
    """Return when the command has ended, or should be stopped."""
    counts, last_batch, next_sample = [0], time.monotonic(), 0.0
    while True:
        status, before, now = job.status(), counts, time.monotonic()
        records.read_on()
        counts = records.counts()
        last_batch = last_batch if counts == before else now
        show(max(counts))
        is_done, is_quiet = min(counts) >= plan.batches, now - last_batch > _PATIENCE_SECONDS
        if plan.checks and (is_done or now >= next_sample):  # a sample stalls a large process
            result.peak_memory = max(result.peak_memory, job.memory())
            next_sample = now + 5 * (time.monotonic() - now)
        # A rank that reads fewer batches may be waiting for one that is being held.
        if is_done or (is_quiet and max(counts) >= plan.batches):
            result.was_stopped = True
            return
        if status is not None:
            if status < 0:
                result.failure = f"was killed by signal {-status} ({signal.strsignal(-status)})"
            elif status > 0:
                result.failure = f"exited with status {status}"
            return
        if is_quiet and plan.side == STOCK and _LOST_BATCH.search(_tail(output, 100)):
            result.failure = "hung after a batch could not be sent"
            return
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _tail(path: Path, lines: int) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 200 * lines))
        return "\n".join(file.read().decode(errors="replace").rstrip().splitlines()[-lines:])
