"""One run of the command, on one side."""

import dataclasses
import fcntl
import json
import os
import re
import shutil
import signal
import tempfile
import time
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import Any, BinaryIO

from .processes import Job
from .records import LoaderId, Readings, Record, Records

STOCK, SHMPOOL = "stock", "shmpool"
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGPIPE)
EXAMPLE = "Give a program and its arguments, as in: shmpool compare -- python train.py"
_PATIENCE, _LONGEST_STEP = 10, 120  # seconds in which no batch comes and little is written
# Stock prints this traceback when it fails to send a batch, and then waits for that batch for ever.
_LOST_BATCH = re.compile(r'queues\.py", line \d+, in _feed')


class CompareError(Exception):
    """There is no result."""


@dataclasses.dataclass
class Run:
    side: str
    workers: int | None
    checks: bool  # hashing lets workers get ahead, so a run either checks its batches or is timed
    loaders: dict[LoaderId, Readings] = dataclasses.field(default_factory=dict)
    was_stopped: bool = False
    failure: str | None = None  # it completes the sentence "The command ..."
    output: str = ""
    peak_memory: int = 0


class Trial(list[Run]):
    """The runs with one number of workers."""

    def good(self, side: str, checks: bool) -> list[Run]:
        alike = [run for run in self if (run.side, run.checks) == (side, checks)]
        return [run for run in alike if run.loaders and not run.failure]

    def failed(self) -> Run | None:
        """It was one on stock, since a failure on shmpool ends the comparison."""
        return next((run for run in self if run.failure), None)


def carry_out(run: Run, command: list[str], batches: int, lists_samples: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="shmpool-") as name:
        folder, job, records = Path(name), Job(), Records(Path(name))
        orders = {"folder": name, "batches": batches, "lists_samples": lists_samples}
        orders |= {"workers": run.workers, "checks": run.checks}  # for _shmpool_boot.compare
        with (folder / "lock").open("w") as lock, (folder / "output").open("wb") as output:
            fcntl.flock(lock, fcntl.LOCK_EX)  # a trainer that has all its batches waits on it
            try:
                root = _start(run, command, orders, output)
                _follow(run, job, root, records, batches, folder / "output")
            finally:
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
                survivors = job.kill()
                records.read_on()
                for scratch in (each for held in records.all("held") for each in held["folders"]):
                    shutil.rmtree(scratch, ignore_errors=True)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        run.loaders, run.output = records.loaders(), _tail(folder / "output", 20)
    if survivors:
        raise CompareError(f"could not end the command's processes {survivors}. End them yourself.")


def _start(run: Run, command: list[str], orders: Record, output: BinaryIO) -> Popen[Any]:
    """A session of its own keeps the terminal's Ctrl-C from the job's handlers."""
    hash_seed = os.environ.get("PYTHONHASHSEED", "")
    environment = os.environ | {
        **({"SHMPOOL": "1"} if run.side == SHMPOOL else {"SHMPOOL": "0", "SHMPOOL_SHARE": "0"}),
        "PYTHONHASHSEED": hash_seed if hash_seed.isdecimal() else "0",
        "_SHMPOOL_COMPARE_SIDE": run.side,
        "_SHMPOOL_COMPARE_ORDERS": json.dumps(orders),
    }
    streams: Record = {"stdin": DEVNULL, "stdout": output, "stderr": output}
    try:
        return Popen(command, env=environment, start_new_session=True, **streams)
    except OSError as error:
        reason = "it was not found" if isinstance(error, FileNotFoundError) else error.strerror
        raise CompareError(f"cannot run {command[0]!r}: {reason}. {EXAMPLE}") from None


def _follow(run: Run, job: Job, root: Popen[Any], records: Records, most: int, log: Path) -> None:
    """Return when the command has ended, or should be stopped."""
    progress, last_progress, next_sample = None, 0.0, 0.0
    while (status := root.poll()) is None:
        before, now = progress, time.monotonic()
        records.read_on()
        counts, held = records.counts("batch"), records.counts("held")
        progress = counts, any(held) and job.written() >> 20
        last_progress = last_progress if progress == before else now
        if run.checks and (all(held) or now >= next_sample):
            run.peak_memory = max(run.peak_memory, job.memory())
            next_sample = now + 5 * (time.monotonic() - now)  # a sample stalls a large process
        # A rank that is short of batches may wait for one that is held. Any other is in a step.
        is_in_step = counts.count(most) > sum(map(bool, held))
        is_quiet = now - last_progress > (_LONGEST_STEP if is_in_step else _PATIENCE)
        if all(held) or (is_quiet and any(held)):
            run.was_stopped = True
            return
        if is_quiet and run.side == STOCK and _LOST_BATCH.search(_tail(log, 100)):
            run.failure = "hung after a batch could not be sent"
            return
        time.sleep(0.1)
    if status < 0:
        run.failure = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    elif status > 0:
        run.failure = f"exited with status {status}"


def _tail(path: Path, lines: int) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 200 * lines))
        return "\n".join(file.read().decode(errors="replace").rstrip().splitlines()[-lines:])
