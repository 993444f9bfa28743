"""All the processes of a run: starting them, measuring their memory and ending them."""

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
# These remove a dead job's files from /dev/shm, and then end by themselves.
_CLEANERS = re.compile(r"multiprocessing\.resource_tracker import main|^torch_shm_manager$")
_SHARED_FILE = re.compile(r"^/memfd:|^/dev/shm/|/shmpool-[^/]* \(deleted\)$")


class Job:
    def __init__(self) -> None:
        # Orphans come to this process, so one that has left its parent and session is still found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._strangers = psutil.Process().children()  # such as the tee of a shell's >(tee log)
        self._root: subprocess.Popen[bytes] | None = None

    def start(self, command: list[str], environment: dict[str, str], output: Path) -> None:
        """A session of its own keeps the terminal's Ctrl-C from the job's handlers."""
        with output.open("wb") as file:
            self._root = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def status(self) -> int | None:
        return self._root.poll() if self._root else None

    def memory(self) -> int:
        """Private and shared memory, with each page counted once. Zero if the kernel is too old."""
        sizes, files = {"Pss_Anon": 0, "Pss_Shmem": 0}, {}
        for process in self._processes():
            with contextlib.suppress(OSError):
                rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                for name, kib in re.findall(r"(Pss_Anon|Pss_Shmem): +(\d+)", rollup):
                    sizes[name] += int(kib) << 10
                files.update(_shared_files(process.pid))
        # Much of a pool, and a batch on its way, is in a file that is open but not mapped.
        return sizes["Pss_Anon"] and sizes["Pss_Anon"] + max(
            sizes["Pss_Shmem"], sum(files.values())
        )

    def kill(self) -> list[int]:
        """Return the pids that have survived.

        It is SIGKILL at once, since a job's handler for SIGTERM may overwrite a checkpoint, or
        queue the job again. Parents go first, so that no launcher sees its child end and goes on.
        """
        sockets = self._socket_folders()
        self._kill_until_gone(spare=_is_cleaner, seconds=10)
        survivors = self._kill_until_gone(spare=lambda _: False, seconds=60)
        for folder in sockets:
            shutil.rmtree(folder, ignore_errors=True)
        return survivors

    def _kill_until_gone(self, spare: Callable[[psutil.Process], bool], seconds: int) -> list[int]:
        deadline = time.monotonic() + seconds
        while (processes := self._processes()) and time.monotonic() < deadline:
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    if not spare(process):
                        process.kill()
            time.sleep(0.02)
            self.status()
            for process in processes:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(process.pid, os.WNOHANG)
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

    def _socket_folders(self) -> set[Path]:
        """The folders that multiprocessing has made for its sockets, and removes at a clean end."""
        pids, folders = {process.pid for process in self._processes()}, set()
        with contextlib.suppress(OSError, psutil.Error):
            for socket in psutil.net_connections("unix") if pids else ():
                folder = Path(str(socket.laddr)).parent
                if socket.pid in pids and folder.is_absolute() and folder.name.startswith("pymp-"):
                    folders.add(folder)
        return folders


def _is_cleaner(process: psutil.Process) -> bool:
    return any(map(_CLEANERS.search, process.cmdline()))


def _shared_files(pid: int) -> dict[tuple[int, int], int]:
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if _SHARED_FILE.search(os.readlink(link)):
                status = link.stat()
                found[status.st_dev, status.st_ino] = status.st_blocks * 512
    return found
