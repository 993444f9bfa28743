"""What one process tells the command: a file with a line of JSON for each loader and each batch."""

import collections
import contextlib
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

# A thread whose innermost frame is in one of these is waiting for another thread or process.
_WAITING = ("threading", "selectors", "concurrent.futures.thread", __name__)
_LONGEST_STEP = 30  # seconds; for so long a process's other threads may go on working


class Recorder:
    def __init__(self, orders: Any) -> None:
        self._orders = orders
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
        about = {"made_at": origin[0], "in_order": bool(in_order), **_describe(loader)}
        key = origin, loader.batch_size, str(about)
        with self._lock:
            if key not in self._loaders:
                self._loaders[key] = len(self._loaders)
                with contextlib.suppress(Exception):  # a sampler need not have a length
                    about["length"] = 0 if about["is_stream"] else len(loader)
                self._write(event="loader", workers=int(loader.num_workers), **about)
            return self._loaders[key]

    def note(self, event: str, batch: object, **record: Any) -> None:
        """The event is "batch", or "end" if the loader has raised an exception in its place."""
        record["at"] = time.perf_counter()
        if self._orders.checks:
            record["places"], record["unread"] = digest(batch)
            pool = sys.modules.get("shmpool")
            record["pooled"] = pool is not None and pool.stats().reserved_bytes > 0
        with self._lock:
            self._made.clear()
            self._batches += event == "batch"
            if self._batches <= self._orders.batches:
                self._write(event=event, **record)

    def hold_if_done(self) -> None:
        """Wait to be killed. The command holds the lock, so getting it means that it has died."""
        if self._batches >= self._orders.batches:
            _wait_for_other_threads()
            with contextlib.suppress(OSError), open(Path(self._orders.folder, "lock")) as lock:
                self._write(event="held", folders=_temporary_folders())
                fcntl.flock(lock, fcntl.LOCK_SH)
            os.kill(os.getpid(), signal.SIGKILL)

    def _write(self, **record: Any) -> None:
        """The file is not kept open, since the program may close descriptors that it never made."""
        text = json.dumps(record) + "\n"
        if self._path is None:
            self._path = Path(self._orders.folder, f"{os.getpid()}-{time.monotonic_ns()}.jsonl")
            text = json.dumps(_about_process()) + "\n" + text
        with open(self._path, "a") as file:
            file.write(text)


def _wait_for_other_threads() -> None:
    """The loop may lag behind a thread that prefetches, and a thread may be saving a checkpoint."""
    deadline, calm = time.monotonic() + _LONGEST_STEP, 0
    while calm < 3 and time.monotonic() < deadline:
        time.sleep(0.03)
        frames = sys._current_frames()
        tops = [frames.get(each.ident or 0) for each in threading.enumerate() if not each.daemon]
        is_calm = all(top.f_globals.get("__name__") in _WAITING for top in tops if top)
        calm = calm + 1 if is_calm else 0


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


def _describe(loader: Any) -> dict[str, Any]:
    """A selection tells a subset from another of the same length."""
    dataset, is_stream = loader.dataset, isinstance(loader.dataset, IterableDataset)
    about: dict[str, Any] = {
        "dataset": type(dataset).__name__,
        "samples": None,
        "is_stream": is_stream,
    }
    with contextlib.suppress(Exception):
        if not is_stream:  # whose length may take a pass to find
            about["samples"] = len(dataset)
        if isinstance(dataset, Subset):
            about["dataset"] = f"{about['dataset']} of {type(dataset.dataset).__name__}"
            about["selection"] = list(map(int, dataset.indices[:32]))
    return about


def _temporary_folders() -> list[str]:
    """Those that this process would remove at its end, were it not about to be killed."""
    finalizers = [each.peek() for each in list(weakref.finalize._registry)]  # type: ignore[attr-defined]
    return [
        os.fsdecode(os.path.abspath(owner.name))
        for owner, _, _, options in filter(None, finalizers)
        if type(owner) is tempfile.TemporaryDirectory and options.get("delete", True)
    ]
