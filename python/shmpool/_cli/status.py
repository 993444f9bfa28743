"""``shmpool status``: a running job, seen from outside. It takes no lock and writes nothing."""

import contextlib
import time
from typing import Any

import psutil

from .._base import _core, cgroups
from .._base.activity import Activity
from .._base.errors import amount
from .._diagnostics import activity
from .._diagnostics.memory.private import private_bytes
from . import jobs
from .jobs import Sighting

Job = dict[str, Any]


class NoJobError(Exception):
    """Its text is the one line that the command prints."""


def all_jobs() -> list[Job]:
    found = []
    for files in jobs.families():
        with contextlib.suppress(_core.ForeignFile):
            found.append(_describe(files))
    return sorted(filter(None, found), key=lambda job: job["pid"])


def job_of(pid: int) -> Job:
    try:
        has_pool = bool(jobs.pool_files(pid))
        # A launcher such as torchrun has no pool, but its ranks do.
        pids = {pid} if has_pool else {each.pid for each in psutil.Process(pid).children()}
    except PermissionError:
        raise NoJobError(f"process {pid} belongs to another user; run this as that user.") from None
    except (OSError, psutil.Error):
        raise NoJobError(f"there is no process {pid}.") from None
    files = [
        sightings
        for family in jobs.families()
        if any(each.pid in pids for sightings in family for each in sightings)
        for sightings in family
    ]
    try:
        job = _describe(files)
    except _core.ForeignFile as error:
        raise NoJobError(f"cannot read the pool of process {pid}: {error}.") from None
    if job is None:
        raise NoJobError(
            f"process {pid} has no pool. It does not use shmpool, or has not started a loader or"
            " shared a tensor yet."
        )
    return job


def render(job: Job) -> str:
    lines = [f"job {job['pid']}: {job['command']}"]
    if (memory := job["memory"]) is not None:
        lines.append(
            f"memory: {amount(memory['available'])} of headroom under a limit of"
            f" {amount(memory['limit'])}"
        )
    for pool in job["pools"]:
        owner = f" of {pool['pid']}" if pool["purpose"] == "batch" and pool["pid"] else ""
        most = "" if pool["max_size"] is None else f", max_size {amount(pool['max_size'])}"
        lines.append(
            f"{pool['purpose']} pool{owner}: {amount(pool['reserved_bytes'])} reserved,"
            f" {amount(pool['used_bytes'])} used, peak {amount(pool['peak_used_bytes'])}{most}"
        )
    rows = [["PID", "NAME", "ROLE", "HOLDS", "PRIVATE", "DOING"]]
    for each in job["processes"]:
        role = each["role"] + ("" if each["worker_id"] is None else f" {each['worker_id']}")
        doing = (
            "" if each["activity"] is None else f"{each['activity']} for {each['seconds']:.1f} s"
        )
        doing += "" if each["batch"] is None else f" (batch {each['batch']})"
        doing += " [stopped]" if each["stopped"] else ""
        sizes = amount(each["held_bytes"]), amount(each["private_bytes"])
        rows.append([str(each["pid"]), each["name"], role, *sizes, doing.strip()])
    return "\n".join([*lines, "", table(rows)])


def render_list(found: list[Job]) -> str:
    rows = [["PID", "PROCESSES", "RESERVED", "USED", "COMMAND"]]
    for job in found:
        sizes = [
            sum(pool[key] for pool in job["pools"]) for key in ("reserved_bytes", "used_bytes")
        ]
        rows.append(
            [str(job["pid"]), str(len(job["processes"])), *map(amount, sizes), job["command"][:60]]
        )
    return table(rows) if found else "No running job of this user has a pool."


def _describe(files: list[list[Sighting]]) -> Job | None:
    pools, processes = [], dict[int, dict[str, Any]]()
    for sightings in files:
        if (pool := jobs.reading(sightings)) is None:
            continue
        pools.append(pool)
        outside = {jobs.pid_inside(each.pid): each.pid for each in sightings}
        for member in pool.pop("members"):
            if (pid := outside.get(member["pid"])) is None:
                continue
            if member["is_creator"]:
                pool["pid"] = pid
            with contextlib.suppress(psutil.Error):
                if pid not in processes:
                    processes[pid] = _process(pid)
                _add_membership(processes[pid], member, pool["purpose"] == "batch")
    if not processes:
        return None
    listed = sorted(processes.values(), key=lambda each: (each.pop("started"), each["pid"]))
    commands = [each.pop("command") for each in listed]
    return {
        "pid": listed[0]["pid"],
        "command": commands[0],
        "memory": _memory(listed[0]["pid"]),
        "pools": sorted(pools, key=lambda pool: pool["purpose"]),
        "processes": listed,
    }


def _process(pid: int) -> dict[str, Any]:
    process = psutil.Process(pid)
    return {
        "pid": pid,
        "name": _printable(process.name()),
        "role": "other",
        "worker_id": None,
        "held_bytes": 0,
        "private_bytes": private_bytes(pid),
        "activity": None,
        "seconds": None,
        "batch": None,
        "stopped": process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP),
        "command": _printable(" ".join(process.cmdline())),
        "started": process.create_time(),
    }


def _add_membership(entry: dict[str, Any], member: dict[str, Any], for_batches: bool) -> None:
    entry["held_bytes"] += member["held_bytes"]
    if for_batches and member["is_creator"]:
        entry["role"] = "trainer"
    elif member["worker_id"] >= 0:
        has_batch = member["activity"] > Activity.IDLE
        entry.update(
            role="worker",
            worker_id=member["worker_id"],
            activity=activity.describe(member["activity"]),
            seconds=round(max(0, time.monotonic() - member["since"] / 1e9), 3),
            batch=member["batch"] if has_batch else None,
        )


def _memory(pid: int) -> dict[str, Any] | None:
    """The job's own limit, since it may run in another cgroup than this command."""
    with contextlib.suppress(OSError):
        room = cgroups.headroom(pid=pid).tightest()
        return {"limit": room.limit, "available": room.available, "source": _printable(room.source)}
    return None


def _printable(text: str) -> str:
    """A process chooses its own name, and must not be able to steer the terminal with it."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
