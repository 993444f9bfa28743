"""Finding the directories of a process's cgroup and of its ancestors.

`root` is where proc/ and sys/ are found.
"""

import os
import re
from pathlib import Path

from . import _core
from .interrupts import ignoring

_MEMBERSHIP = re.compile(r"^\d+:([^:]*):(.*)", re.MULTILINE)
# The cgroup that a mount shows, its mount point, its type and its options.
_MOUNT = re.compile(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", re.MULTILINE)


def headroom(root: str = "", check: bool = True, pid: int | str = "self") -> _core.Headroom:
    is_v1, groups = find("memory", root, pid)
    return _core.Headroom(root, check, is_v1, list(map(os.fsencode, groups)))


def find(controller: str, root: str = "", pid: int | str = "self") -> tuple[bool, list[Path]]:
    """Whether the controller is on v1, and the directories that are mounted, innermost first."""
    memberships = _MEMBERSHIP.findall(os.fsdecode(_core.read_text(f"{root}/proc/{pid}/cgroup")))
    paths = {name: path for names, path in memberships for name in names.split(",")}
    is_v1 = controller in paths  # a hybrid host lists both hierarchies
    found: list[list[Path]] = [[]]
    mounts = os.fsdecode(_core.read_text(f"{root}/proc/self/mountinfo"))
    for top, place, kind, options in _MOUNT.findall(mounts):
        if (kind == "cgroup" and controller in options.split(",")) if is_v1 else kind == "cgroup2":
            mount = Path(root + _unescaped(place))
            if group := _locate(paths.get(controller, paths.get("", "")), _unescaped(top), mount):
                found.append([group, *group.parents[: len(group.parts) - len(mount.parts)]])
    return is_v1, max(found, key=len)


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), path)


def _locate(path: str, top: str, mount: Path) -> Path | None:
    """Each path starts at the reader's cgroup namespace, and goes up as far as it must first."""
    names, tops = Path("/", path).parts[1:], Path(top).parts[1:]
    up, hidden = names.count(".."), tops.count("..") - names.count("..")
    if hidden == 0 and names[: len(tops)] == tops:
        return mount.joinpath(*names[len(tops) :])
    # A mount from outside the namespace starts above its root, and the names between are hidden.
    if hidden > 0 and set(tops) == {".."}:
        for outer in mount.glob("/".join("*" * hidden)):
            group = outer.joinpath(*names[up:])
            with ignoring(OSError):  # other jobs' cgroups come and go, and a threaded one refuses
                if b"%d" % os.getpid() in (group / "cgroup.procs").read_bytes().split():
                    return group
    return None
