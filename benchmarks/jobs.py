"""Times whole jobs, from their first `iter` to the end of their process.

Each job is a function in ordinary.py. It runs in a new interpreter, with or without SHMPOOL=1.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from measure import Figures
from ordinary import JOBS, cpu_seconds

SCRIPT = str(Path(__file__).with_name("ordinary.py"))


def speed(name: str, with_pool: bool) -> Figures:
    launcher = []
    if (ranks := JOBS[name].ranks) > 1:
        # The module behind `torchrun`. It would look for ended ranks only ten times a second.
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher += [f"--nproc-per-node={ranks}", "--monitor-interval=0.01"]
    variables = {"SHMPOOL": str(int(with_pool)), "GLOO_SOCKET_IFNAME": "lo"}
    cpu_before = cpu_seconds()
    job = subprocess.run(
        [sys.executable, *launcher, SCRIPT, name],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    ended = time.monotonic()
    if job.returncode != 0:
        raise RuntimeError(f"The job {name} ended with status {job.returncode}:\n{job.stderr}")
    began, spent = zip(*(map(float, line.split()) for line in job.stdout.splitlines()), strict=True)
    return {"seconds": ended - min(began), "cpu_seconds": cpu_seconds() - cpu_before - sum(spent)}
