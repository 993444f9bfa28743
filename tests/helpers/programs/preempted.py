"""Two ranks. Rank 1 loses a worker, so torchrun sends SIGTERM to rank 0 and its workers."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch

from support import Numbered, loader, wait_until

signal.alarm(100)  # Torchrun gives each rank a session of its own, which a failed test cannot end.
directory = Path(sys.argv[1])
batches = iter(loader(Numbered(10**6), timeout=0, multiprocessing_context="fork"))
kept = [next(batches), next(batches)]
workers = [psutil.Process(worker.pid) for worker in batches._workers]

if os.environ["RANK"] == "1":
    wait_until((directory / "ready").exists)
    workers[0].kill()
    for _ in batches:
        pass
else:
    signalled = []
    signal.signal(signal.SIGTERM, lambda *_: signalled.append(True))
    (directory / "ready").touch()
    wait_until(lambda: signalled)
    time.sleep(0.5)
    torch.save(kept, directory / "checkpoint")
