"""The files that datasets read. They are written once, and kept under build/."""

import shutil
from collections.abc import Callable
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "build" / "benchmark-data"


def made_by(write: Callable[[Path], None]) -> Path:
    """Return the folder that `write` has filled."""
    folder = FOLDER / write.__name__.removeprefix("write_")
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        write(unfinished)
        unfinished.rename(folder)
    return folder
