"""Finding running pools through /proc, which shows only this user's descriptors."""

import contextlib
import os
from typing import NamedTuple

import psutil

from .._base import _core


class Sighting(NamedTuple):
    pid: int
    fd: int


class Survey:
    """Which processes have which pool files open. Nothing is opened yet."""

    def __init__(self) -> None:
        self.files: dict[tuple[int, int], list[Sighting]] = {}
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                for identity, fd in pool_files(pid).items():
                    self.files.setdefault(identity, []).append(Sighting(pid, fd))

    def families(self) -> list[list[list[Sighting]]]:
        """The files in groups, two of which never have a process in common."""
        families: list[tuple[set[int], list[list[Sighting]]]] = []
        for sightings in self.files.values():
            pids, files = {each.pid for each in sightings}, [sightings]
            for family in [family for family in families if family[0] & pids]:
                families.remove(family)
                pids, files = pids | family[0], family[1] + files
            families.append((pids, files))
        return [files for _, files in families]


def pool_files(pid: int) -> dict[tuple[int, int], int]:
    """A descriptor for each file that is named like a pool, by its device and inode."""
    found = {}
    for number in os.listdir(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{number}"
        with contextlib.suppress(FileNotFoundError):
            name = os.path.basename(os.readlink(link))
            in_memory = name in ("memfd:shmpool (deleted)", "memfd:shmpool-sharing (deleted)")
            if in_memory or (name.startswith("shmpool-") and name.endswith(" (deleted)")):
                status = os.stat(link)
                found[status.st_dev, status.st_ino] = int(number)
    return found


def snapshot(sightings: list[Sighting]) -> _core.Snapshot | None:
    """None if all of them have ended. Raises ForeignFile for a pool of another layout."""
    for sighting in sightings:
        with contextlib.suppress(OSError):
            return _core.Snapshot.take(sighting.pid, sighting.fd)
    return None


def pid_inside(pid: int) -> int:
    """What a process takes its own pid to be, which differs if it runs in a container."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as lines:
        for line in lines:
            if line.startswith(b"NSpid:"):
                return int(line.split()[-1])
    return pid
