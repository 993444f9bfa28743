"""All the processes of a run: measuring them and ending them."""

import collections
import contextlib
import ctypes
import os
import re
import time

import psutil

from ..._diagnostics import proc
from ..jobs import POOL_NAME

_PR_SET_CHILD_SUBREAPER = 36
# These remove a dead job's files from /dev/shm, and then end by themselves.
_CLEANERS = re.compile(r"multiprocessing\.resource_tracker import main|^torch_shm_manager$")
_SHARED = re.compile(rf"^(/memfd:|/dev/shm/|/dev/zero|/SYSV|\[anon_shmem)|{POOL_NAME.pattern}")
# In smaps: a mapping's inode and name, its share of the pages, and those that it has copied.
_MAPPING = re.compile(
    r"(?ms)^\w+-\w+ \S+ \S+ \S+ (\d+) *(.*?)$.*?^Pss: +(\d+).*?^Anonymous: +(\d+)"
)


class Job:
    """All that this process starts from now on."""

    def __init__(self) -> None:
        # Orphans come to this process, so one that has left its parent and session is still found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._strangers = psutil.Process().children()  # such as the tee of a shell's >(tee log)

    def memory(self) -> int:
        """Private and shared memory, with each page counted once. Zero if the kernel is too old."""
        private, mapped, files = 0, collections.Counter[tuple[int, str]](), {}
        for pid in (process.pid for process in self._processes()):
            rollup = proc.read(f"/proc/{pid}/smaps_rollup")
            private += sum(map(int, re.findall(rb"Pss_Anon: +(\d+)", rollup))) << 10
            smaps = os.fsdecode(proc.read(f"/proc/{pid}/smaps"))
            for inode, name, share, copied in _MAPPING.findall(smaps):
                if _SHARED.search(name):
                    mapped[int(inode), name] += max(0, int(share) - int(copied)) << 10
            with contextlib.suppress(OSError):
                for link, name in proc.open_files(pid).items():
                    if _SHARED.search(name):
                        files[os.stat(link).st_ino, name] = os.stat(link).st_blocks * 512
        # An open file counts whole, since much of a pool, and a batch on its way, is not mapped.
        return private and private + sum({**mapped, **files}.values())

    def written(self) -> int:
        counts = [proc.numbers(f"/proc/{process.pid}/io") for process in self._processes()]
        return sum(each[1] for each in counts if each)

    def kill(self) -> list[int]:
        """Return the pids that have survived.

        It is SIGKILL at once, since a job's handler for SIGTERM may overwrite a checkpoint, or
        queue the job again. Parents go first, so that no launcher sees its child end and goes on.
        """
        began = time.monotonic()
        while (processes := self._processes()) and (age := time.monotonic() - began) < 70:
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    if age > 10 or not any(map(_CLEANERS.search, process.cmdline())):
                        process.kill()
            time.sleep(0.02)
            psutil.wait_procs(processes, timeout=0)
        return [process.pid for process in processes]

    def _processes(self) -> list[psutil.Process]:
        """Each comes after its parent."""
        found = []
        for child in psutil.Process().children():
            if child not in self._strangers:
                with contextlib.suppress(psutil.Error):
                    found.append(child)
                    found += child.children(recursive=True)
        return found
