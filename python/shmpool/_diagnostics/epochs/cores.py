"""What limits a worker's use of the cores, and what makes it start threads."""

import sys
from pathlib import Path

from ..._base import cgroups
from ..._base.interrupts import ignoring
from .. import proc

ROOT = ""  # where proc/ and sys/ are found


class Quota:
    """The tightest CPU quota of this process's cgroup and its ancestors."""

    def __init__(self) -> None:
        quotas = []
        with ignoring(OSError):
            quotas = [
                (n, str(each)) for each in cgroups.find("cpu", ROOT)[1] if (n := _quota_of(each))
            ]
        self.cores, self._group = min(quotas, default=(0.0, ""))

    def throttled_ns(self) -> int:
        words = proc.read(f"{self._group}/cpu.stat").split() if self.cores else []
        counts = dict(zip(words[::2], words[1::2], strict=False))
        return int(counts.get(b"throttled_time", 0)) + 1000 * int(counts.get(b"throttled_usec", 0))


def _quota_of(group: Path) -> float:
    found = proc.numbers(f"{group}/cpu.max") or [
        *proc.numbers(f"{group}/cpu.cfs_quota_us"),
        *proc.numbers(f"{group}/cpu.cfs_period_us"),
    ]
    return found[0] / found[1] if len(found) == 2 and found[1] else 0


def thread_remedies() -> str:
    """A sentence for each well-known library that is set to use several threads in this process."""
    remedies = []
    for name, setting in (("torch", "_num_threads"), ("cv2", "NumThreads")):
        if (count := getattr(sys.modules.get(name), f"get{setting}", int)()) > 1:
            remedies.append(f"{name} uses {count}: call {name}.set{setting}(1) in worker_init_fn.")
    return " ".join(remedies)
