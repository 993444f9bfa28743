"""The command's arguments, and the order of its runs."""

import argparse
import json
import os
import shlex
import signal
import sys
from typing import NoReturn

from . import figures, report, runs, verdict
from .records import Record
from .runs import SHMPOOL, STOCK, CompareError, Run, Trial


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, add = "%(prog)s [OPTION...] -- COMMAND...", parser.add_argument
    purpose = "stop each run after this many batches (default: 200)"
    add("--batches", type=lambda text: _number(text, 2), default=200, metavar="N", help=purpose)
    purpose = "try each of these as every loader's num_workers (default: the program's own)"
    add("--workers", type=_counts, default=[None], metavar="2,4,8", help=purpose)
    purpose = "time each side this many times (default: 3)"
    add("--rounds", type=lambda text: _number(text, 1), default=3, metavar="N", help=purpose)
    add("--yes", action="store_true", help="do not ask before the first run")
    add("program", nargs=argparse.REMAINDER, metavar="COMMAND", help="the job, as you run it")


def _counts(text: str) -> list[int]:
    return list(dict.fromkeys(_number(each, least=0) for each in text.split(",")))


def _number(text: str, least: int) -> int:
    if not text.strip().isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
    return int(text)


def main(arguments: argparse.Namespace) -> int:
    for ending in runs.ENDING_SIGNALS:
        if signal.getsignal(ending) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(ending, _leave)
    command = arguments.program[arguments.program[:1] == ["--"] :]
    trials = [_trial(workers, arguments.rounds) for workers in arguments.workers]
    # What other numbers of workers read is checked against what the program's own does.
    extra = [] if arguments.workers == [None] else [Trial([Run(SHMPOOL, None, checks=True)])]
    schedule, run = [(trial, run) for trial in trials + extra for run in trial], None
    try:
        _ask(command, len(schedule), arguments)
        for number, (trial, run) in enumerate(schedule, 1):
            if run.side == SHMPOOL or not trial.failed():
                title = f"{'checking' if run.checks else 'timing'} {run.side}"
                _say(f"run {number} of {len(schedule)}: {title}{report.with_count(run.workers)}")
                runs.carry_out(run, command, arguments.batches, run.checks and bool(extra))
                _check(trial, run)
    except CompareError as error:
        output = run.output if run else ""
        _say(f"shmpool: {error}{report.ending(output)}")
        if arguments.json:
            print(json.dumps({"error": str(error), "output": output}, indent=2))
        return 2
    finally:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    loaders = figures.of_loaders(trials, (extra or trials)[0].good(SHMPOOL, checks=True)[0])
    batches = verdict.combine(*(loader["batches"] for loader in loaders))
    result: Record = {"command": command, "batches": batches, "loaders": loaders}
    result["stock_failures"] = [
        {"workers": run.workers, "failure": run.failure, "output": run.output}
        for run in filter(None, map(Trial.failed, trials))
    ]
    result["conclusion"] = report.conclusion(result, arguments.workers)
    _say("")
    print(json.dumps(result, indent=2) if arguments.json else report.render(result))
    return 1 if batches["verdict"] == "different" else 0


def _leave(number: int, _frame: object) -> NoReturn:
    """The run is ended as the exception passes, which a second Ctrl-C must not cut short."""
    for each in runs.ENDING_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _trial(workers: int | None, rounds: int) -> Trial:
    """Stock is checked first and last, so that shmpool is not blamed for what a run leaves."""
    timed = ([SHMPOOL, STOCK, STOCK, SHMPOOL] * rounds)[: 2 * rounds]
    checked = [Run(side, workers, checks=True) for side in (STOCK, SHMPOOL, STOCK)]
    return Trial(checked + [Run(side, workers, checks=False) for side in timed])


def _ask(command: list[str], times: int, arguments: argparse.Namespace) -> None:
    if not command:
        raise CompareError(f"no command was given. {runs.EXAMPLE}")
    _say(
        f"This will run up to {times} times: {shlex.join(command)}\nEach run is stopped early,"
        f" after {arguments.batches} batches. Until then it writes and rotates its outputs as any"
        " run does, so it may replace or delete checkpoints that you have."
    )
    if settings := [f"{name}={os.environ[name]}" for name in os.environ if name[:8] == "SHMPOOL_"]:
        _say(f"The runs with shmpool have {' '.join(sorted(settings))}.")
    if not arguments.yes:
        if not (os.isatty(0) and os.isatty(2)):
            raise CompareError("nothing was run, since there is no terminal to ask on. Add --yes.")
        _say("Go on? [y/N] ", end="")
        if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
            raise CompareError("nothing was run.")


def _check(trial: Trial, run: Run) -> None:
    """That the command fails only on stock is a result."""
    count, has_worked = report.with_count(run.workers), trial.good(STOCK, checks=True)
    if run.failure and run.side == SHMPOOL and has_worked:
        raise CompareError(
            f"the command {run.failure} on shmpool{count}, after it had worked on stock. Either"
            " shmpool or a setting of it is the cause, or the command cannot be run again."
        )
    if run.failure and run.side == SHMPOOL:
        where = f"on both sides{count}" if trial[1:] else "with its own numbers of workers"
        raise CompareError(f"the command fails {where}: it {run.failure}.")
    if not (run.failure or run.loaders) and has_worked:
        raise CompareError("the command read no loader this time. Did it resume a finished job?")
    if not (run.failure or run.loaders):
        raise CompareError(
            "the command read no loader that could be seen. It must use torch's DataLoader on this"
            " machine, with torch-shmpool installed and TORCH_DEVICE_BACKEND_AUTOLOAD unset."
        )
    readings = [each for readings in run.loaders.values() for each in readings.values()]
    if run.side == STOCK and any(x.get("pooled") for each in readings for x in each.batches()):
        raise CompareError("the command turned the pool on in a run that was to be stock.")


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)
