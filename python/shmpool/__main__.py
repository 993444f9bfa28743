"""The ``shmpool`` command."""

import argparse
import importlib.metadata
import json
import sys

from . import _doctor


def main() -> int:
    version = f"shmpool {importlib.metadata.version('torch-shmpool')}"
    parser = argparse.ArgumentParser(
        prog="shmpool", description="A shared-memory pool for PyTorch DataLoader batches."
    )
    purpose = "check that the pool works here; exits with 1 if it cannot"
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help=purpose, description=purpose)
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    for each in (parser, doctor):
        each.add_argument("--version", action="version", version=version)
    arguments = parser.parse_args()
    report = _doctor.examine()
    print(json.dumps(report, indent=2) if arguments.json else _doctor.render(report))
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
