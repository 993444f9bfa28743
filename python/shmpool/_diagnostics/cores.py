"""What limits a worker's use of the cores, and what makes it start threads."""

import ctypes
import os
import sys

from .._errors import ignoring
from . import proc

ROOT = ""  # where proc/ and sys/ are found
_BLAS_VARIABLES = {  # by the function that gives the number of threads
    "scipy_openblas_get_num_threads64_": "OPENBLAS_NUM_THREADS",
    "scipy_openblas_get_num_threads": "OPENBLAS_NUM_THREADS",
    "openblas_get_num_threads64_": "OPENBLAS_NUM_THREADS",
    "openblas_get_num_threads": "OPENBLAS_NUM_THREADS",
    "MKL_Get_Max_Threads": "MKL_NUM_THREADS",
    "bli_thread_get_num_threads": "BLIS_NUM_THREADS",
}


class Quota:
    """The tightest CPU quota of this process's cgroup and its ancestors."""

    def __init__(self) -> None:
        quotas = [(cores, group) for group in _cpu_cgroups() if (cores := _quota_of(group))]
        self.cores, self._group = min(quotas, default=(0.0, ""))

    def throttled_ns(self) -> int:
        words = proc.read(f"{self._group}/cpu.stat").split() if self.cores else []
        counts = dict(zip(words[::2], words[1::2], strict=False))
        return int(counts.get(b"throttled_time", 0)) + 1000 * int(counts.get(b"throttled_usec", 0))


def _cpu_cgroups() -> list[str]:
    """A container may see its own cgroup at the top of the mount, which is the last of these."""
    mount, path = "", "/"
    for line in os.fsdecode(proc.read(f"{ROOT}/proc/self/cgroup")).splitlines():
        controllers, _, place = line.partition(":")[2].partition(":")
        if "cpu" in controllers.split(","):
            mount, path = "/cpu", place
        elif not controllers and not mount:
            path = place
    names = path.rstrip("/").split("/")
    return [f"{ROOT}/sys/fs/cgroup{mount}{'/'.join(names[:n])}" for n in range(len(names), 0, -1)]


def _quota_of(group: str) -> float:
    found = proc.numbers(f"{group}/cpu.max") or [
        *proc.numbers(f"{group}/cpu.cfs_quota_us"),
        *proc.numbers(f"{group}/cpu.cfs_period_us"),
    ]
    return found[0] / found[1] if len(found) == 2 and found[1] else 0


def thread_remedies() -> str:
    """A sentence for each well-known library that is set to use several threads in this process."""
    remedies = []
    if (blas := _blas()) is not None and blas[0] > 1:
        remedies.append(f"NumPy's BLAS uses {blas[0]} threads: set {blas[1]}=1.")
    for name, setting in (("torch", "_num_threads"), ("cv2", "NumThreads")):
        if (count := getattr(sys.modules.get(name), f"get{setting}", int)()) > 1:
            remedies.append(f"{name} uses {count}: call {name}.set{setting}(1) in worker_init_fn.")
    return " ".join(remedies)


def _blas() -> tuple[int, str] | None:
    names = ("numpy._core._multiarray_umath", "numpy.core._multiarray_umath")
    for module in filter(None, map(sys.modules.get, names)):
        with ignoring(OSError):
            # A name is also looked for in the libraries that this one was linked with.
            library = ctypes.CDLL(module.__file__, mode=os.RTLD_NOLOAD)
            for function, variable in _BLAS_VARIABLES.items():
                if hasattr(library, function):
                    return getattr(library, function)(), variable
    return None
