"""What one process tells the command: a file with a line of JSON for each loader and each batch."""

import collections
import contextlib
import dataclasses
import fcntl
import json
import os
import signal
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset

from .digest import digest


@dataclasses.dataclass(frozen=True)
class Plan:
    folder: str
    batches: int
    workers: int | None
    checks: bool  # a run either hashes its batches or is timed


class Recorder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._lock = threading.RLock()
        self._path: Path | None = None
        self._loaders: dict[object, int] = {}
        self._made: collections.Counter[str] = collections.Counter()
        self._batches = 0

    def origin(self, line: str) -> tuple[str, int]:
        """Loaders that one line makes in a row are distinct. One for each epoch is the same."""
        self._made[line] += 1
        return line, self._made[line]

    def number_of(self, loader: Any, origin: tuple[str, int], in_order: bool) -> int:
        name, samples, selection = _describe(loader.dataset)
        key = origin, name, samples, selection, loader.batch_size
        with self._lock:
            if key not in self._loaders:
                self._loaders[key] = len(self._loaders)
                self._write(
                    event="loader",
                    dataset=name,
                    samples=samples,
                    made_at=origin[0],
                    workers=int(loader.num_workers),
                    in_order=bool(in_order),
                )
            return self._loaders[key]

    def note(self, loader: int, epoch: int, waited: float, batch: object) -> None:
        record = {"loader": loader, "epoch": epoch, "waited": waited, "at": time.perf_counter()}
        checked: dict[str, Any] = {}
        if self._plan.checks:
            checked["places"], checked["unread"] = digest(batch)
            checked["pooled"] = _has_pool()
        with self._lock:
            self._made.clear()
            self._batches += 1
            if self._batches == self._plan.batches:
                self._write(event="scratch", folders=_temporary_folders())
            if self._batches <= self._plan.batches:
                self._write(event="batch", **record, **checked)

    def hold_if_done(self) -> None:
        """Wait to be killed. The command holds the lock, so getting it means that it has died."""
        if self._batches >= self._plan.batches:
            with contextlib.suppress(OSError), open(Path(self._plan.folder, "lock")) as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
            os.kill(os.getpid(), signal.SIGKILL)

    def _write(self, **record: Any) -> None:
        """The file is not kept open, since the program may close descriptors that it never made."""
        text = json.dumps(record) + "\n"
        if self._path is None:
            self._path = Path(self._plan.folder, f"{os.getpid()}-{time.monotonic_ns()}.jsonl")
            text = json.dumps(_about_process()) + "\n" + text
        with open(self._path, "a") as file:
            file.write(text)


def _about_process() -> dict[str, Any]:
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("LOCAL_WORLD_SIZE", "")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank = str(torch.distributed.get_rank())
        ranks = ranks or str(torch.distributed.get_world_size())
    started = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return {
        "event": "process",
        "rank": int(rank) if rank.isdecimal() else 0,
        "ranks": int(ranks) if ranks.isdecimal() else 1,
        "started": [started, os.getpid()],
    }


def _describe(dataset: Any) -> tuple[str, int | None, str]:
    """Return its name, its length, and what tells it from another subset of that length."""
    name, samples, selection = type(dataset).__name__, None, ""
    with contextlib.suppress(Exception):
        if not isinstance(dataset, IterableDataset):  # whose length may take a pass to find
            samples = len(dataset)
        if isinstance(dataset, Subset):
            name += f" of {type(dataset.dataset).__name__}"
            selection = str(list(map(int, dataset.indices[:32])))
    return name, samples, selection


def _has_pool() -> bool:
    return "shmpool" in sys.modules and sys.modules["shmpool"].stats().reserved_bytes > 0


def _temporary_folders() -> list[str]:
    """Those that this process would remove at its end, were it not about to be killed."""
    finalizers = [each.peek() for each in list(weakref.finalize._registry)]  # type: ignore[attr-defined]
    return [
        os.fsdecode(os.path.abspath(owner.name))
        for owner, _, _, options in filter(None, finalizers)
        if type(owner) is tempfile.TemporaryDirectory and options.get("delete", True)
    ]
