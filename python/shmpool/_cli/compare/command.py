"""The command's arguments, and the order of its runs."""

import argparse
import contextlib
import json
import os
import shlex
import signal
import sys
from typing import NoReturn

from . import figures, report, runs, verdict
from .runs import SHMPOOL, STOCK, CompareError, Plan, Run, Trial

# Stock goes first and last, so that what a first run leaves behind is not blamed on shmpool.
_CHECKED_SIDES = (STOCK, SHMPOOL, STOCK)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--batches N] [--workers 2,4,8] [--rounds N] [--json] -- COMMAND..."
    parser.add_argument(
        "--batches",
        type=lambda text: _number(text, least=2),
        default=200,
        metavar="N",
        help="stop each run after this many batches (default: 200)",
    )
    parser.add_argument(
        "--workers",
        type=lambda text: list(dict.fromkeys(_number(each, least=0) for each in text.split(","))),
        default=[None],
        metavar="2,4,8",
        help="try each of these as every loader's num_workers (default: the program's own)",
    )
    parser.add_argument(
        "--rounds",
        type=lambda text: _number(text, least=1),
        default=3,
        metavar="N",
        help="time each side this many times (default: 3)",
    )
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="COMMAND", help="the job, as you run it"
    )


def _number(text: str, least: int) -> int:
    if not text.strip().isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
    return int(text)


def main(arguments: argparse.Namespace) -> int:
    for number in runs.ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, _leave)
    try:
        session = _Session(arguments)
        session.announce()
        trials = [session.trial(workers) for workers in arguments.workers]
    except CompareError as error:
        _say(f"shmpool: {error}{report.ending(error.output)}")
        if arguments.json:
            print(json.dumps({"error": str(error), "output": error.output}, indent=2))
        return 2
    except SystemExit:
        with contextlib.suppress(OSError):  # the terminal or the pipe may be what has gone
            _say("shmpool: interrupted. The command has been stopped.")
        raise
    finally:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    batches = verdict.judge(trials)
    result = {
        "command": session.command,
        "batches": batches,
        "loaders": figures.of_loaders(trials),
        "stock_failures": [
            {"workers": trial.workers, "failure": run.failure, "output": run.output}
            for trial in trials
            if (run := trial.stock_failure)
        ],
    }
    _say("")
    print(json.dumps(result, indent=2) if arguments.json else report.render(result))
    return 1 if batches["verdict"] == "different" else 0


def _leave(number: int, _frame: object) -> NoReturn:
    """The run is ended as the exception passes, which a second Ctrl-C must not cut short."""
    for each in runs.ENDING_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise SystemExit(128 + number)


class _Session:
    def __init__(self, arguments: argparse.Namespace) -> None:
        words = arguments.program
        self.command: list[str] = words[1:] if words[:1] == ["--"] else words
        if not self.command:
            raise CompareError("no command was given. Try: shmpool compare -- python train.py")
        self._batches, self._rounds = arguments.batches, arguments.rounds
        self._done = 0
        self._total = len(arguments.workers) * (len(_CHECKED_SIDES) + 2 * self._rounds)

    def announce(self) -> None:
        _say(
            f"This will run up to {self._total} times: {shlex.join(self.command)}\nEach run is"
            f" stopped early, after {self._batches} batches. Until then it writes its logs and"
            " checkpoints as usual."
        )
        settings = [f"{name}={os.environ[name]}" for name in os.environ if name[:8] == "SHMPOOL_"]
        if settings:
            _say(f"The runs with shmpool have {' '.join(sorted(settings))}.")

    def trial(self, workers: int | None) -> Trial:
        trial = Trial(workers, {STOCK: [], SHMPOOL: []}, {STOCK: [], SHMPOOL: []})
        for side in _CHECKED_SIDES:
            self._add_run(trial, side, checks=True)
        for number in range(self._rounds):
            for side in (SHMPOOL, STOCK) if number % 2 == 0 else (STOCK, SHMPOOL):
                self._add_run(trial, side, checks=False)
        return trial

    def _add_run(self, trial: Trial, side: str, checks: bool) -> None:
        if side == STOCK and trial.stock_failure:
            self._total -= 1
            return
        run = self._run(Plan(self.command, side, self._batches, trial.workers, checks))
        if run.failure and side == STOCK:
            trial.stock_failure = run
        elif run.failure:
            raise CompareError(_about_failure(trial, run), run.output)
        elif not run.streams:
            raise CompareError(_about_no_batch(trial, run), run.output)
        elif side == STOCK and checks and _had_pool(run):
            raise CompareError("the command turned the pool on in a run that was to be stock.")
        else:
            (trial.checked if checks else trial.timed)[side].append(run)

    def _run(self, plan: Plan) -> Run:
        self._done += 1
        count = "" if plan.workers is None else f", num_workers={plan.workers}"
        purpose = "checking" if plan.checks else "timing"
        title = f"run {self._done} of {self._total}: {purpose} {plan.side}{count}"
        if not sys.stderr.isatty():
            _say(title)
            return runs.run(plan, lambda _: None)
        try:
            return runs.run(plan, lambda got: _say(f"\r{title}: {got} batches", end=""))
        finally:
            _say("")


def _had_pool(run: Run) -> bool:
    return any(batch["pooled"] for stream in run.streams.values() for batch in stream.batches)


def _about_failure(trial: Trial, run: Run) -> str:
    count = "" if trial.workers is None else f" with num_workers={trial.workers}"
    if trial.stock_failure and not trial.checked[STOCK]:
        return f"the command fails on both sides{count}: it {run.failure}."
    return (
        f"the command {run.failure} on shmpool{count}, after it had worked on stock. Either"
        " shmpool or a setting of it is the cause, or the command cannot be run again."
    )


def _about_no_batch(trial: Trial, run: Run) -> str:
    if trial.checked[STOCK]:
        return "the command read no loader when it was run again. Did it resume a finished job?"
    if run.was_watched:
        return "the command read no loader: it ended without a batch from a torch DataLoader."
    return (
        "the command read no loader that could be seen. It must import torch on this machine, in"
        " an environment that has torch-shmpool, and with TORCH_DEVICE_BACKEND_AUTOLOAD unset."
    )


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)
