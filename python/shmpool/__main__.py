"""The ``shmpool`` command."""

import argparse
import importlib
import json
import signal
import sys

from ._base import config
from ._cli import status
from ._cli.compare import command as compare


def main() -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`, as other tools do
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    arguments = _parser().parse_args()
    if arguments.command == "compare":
        return compare.main(arguments)
    if arguments.command == "doctor":
        doctor = importlib.import_module("shmpool._cli.doctor")  # it imports torch
        report = doctor.examine()
        print(json.dumps(report, indent=2) if arguments.json else doctor.render(report))
        return 0 if report["ok"] else 1
    try:
        jobs = status.all_jobs() if arguments.pid is None else [status.job_of(arguments.pid)]
    except status.NoJobError as error:
        print(f"shmpool: {error}", file=sys.stderr)
        return 1
    if arguments.json:
        print(json.dumps({"jobs": jobs} if arguments.pid is None else jobs[0], indent=2))
    else:
        print(status.render_list(jobs) if arguments.pid is None else status.render(jobs[0]))
    return 0


def _parser() -> argparse.ArgumentParser:
    version = f"shmpool {config.VERSION}"
    parser = argparse.ArgumentParser(
        prog="shmpool", description="A shared-memory pool for PyTorch's loaders and queues."
    )
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True)
    purposes = {
        "doctor": "check that the pool works here; exits with 1 if it cannot",
        "status": "show a running job's memory and workers, or list this user's jobs",
        "compare": "run a command on stock and on shmpool; exits with 1 if its batches differ",
    }
    for name, purpose in purposes.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        command.add_argument("--version", action="version", version=version)
    commands.choices["status"].add_argument(
        "pid", nargs="?", type=int, metavar="PID", help="any process of the job"
    )
    compare.add_arguments(commands.choices["compare"])
    return parser


if __name__ == "__main__":
    sys.exit(main())
