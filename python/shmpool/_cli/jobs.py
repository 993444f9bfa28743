"""Finding running pools through /proc, which shows only this user's descriptors."""

import contextlib
import os
import re
from typing import Any, NamedTuple

import psutil

from .._base import _core
from .._base.descriptors import Identity
from .._diagnostics import proc

POOL_NAME = re.compile(r"/(memfd:shmpool|memfd:shmpool-sharing|shmpool-\w{6}) \(deleted\)$")
_MAGIC = b"shmpool\0"  # a pool of any release begins with these bytes


class Sighting(NamedTuple):
    pid: int
    fd: int


def families() -> list[list[list[Sighting]]]:
    """Who has each pool's file open, in groups of files that have no process in common."""
    by_file: dict[Identity, list[Sighting]] = {}
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            for identity, fd in pool_files(pid).items():
                by_file.setdefault(identity, []).append(Sighting(pid, fd))
    found: list[tuple[set[int], list[list[Sighting]]]] = []
    for sightings in by_file.values():
        pids, files = {each.pid for each in sightings}, [sightings]
        for family in [family for family in found if family[0] & pids]:
            found.remove(family)
            pids, files = pids | family[0], family[1] + files
        found.append((pids, files))
    return [files for _, files in found]


def pool_files(pid: int) -> dict[Identity, int]:
    """A descriptor for each file that is named like a pool, and begins like one."""
    found = {}
    for link, name in proc.open_files(pid).items():
        if POOL_NAME.search(name) and os.path.isfile(link):
            with contextlib.suppress(OSError), open(link, "rb", buffering=0) as file:
                if file.read(len(_MAGIC)) == _MAGIC:
                    found[Identity.of(file.fileno())] = int(os.path.basename(link))
    return found


def reading(sightings: list[Sighting]) -> dict[str, Any] | None:
    """None if all of them have ended. Raises ForeignFile for a pool of another layout."""
    for sighting in sightings:
        with contextlib.suppress(OSError):
            return _core.read_pool(sighting.pid, sighting.fd)
    return None


def pid_inside(pid: int) -> int:
    """What a process takes its own pid to be, which differs if it runs in a container."""
    found = re.search(rb"^NSpid:.*\s(\d+)$", proc.read(f"/proc/{pid}/status"), re.MULTILINE)
    return int(found[1]) if found else pid
