"""Building one file on each machine of a torch.distributed job.

The builder is the lowest rank on a machine. It tells the others where /proc shows its descriptor,
which the kernel lets only the same user open. They wait for the seal, and then all ranks exchange
their failures, so that either all return or all raise.
"""

import contextlib
import os
import socket
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from .._base import sealed_files
from .._base.descriptors import Identity, ReadableFile, reopen
from . import file

T = TypeVar("T")
R = TypeVar("R")

_POLL_SECONDS = 0.02


class _Offer(NamedTuple):
    """A rank's empty file, which it fills if it turns out to be a builder."""

    rank: int
    machine: tuple[object, ...]
    path: str
    identity: Identity


class _Group:
    """All ranks, over gloo whatever the job's backend. It needs no GPU and notices a death."""

    def __init__(self, failed: str) -> None:
        self._failed = failed
        self._group = dist.new_group(backend="gloo")

    def exchange(self, value: T) -> list[T]:
        """Return every rank's value, by way of rank 0.

        A collective would run on one of gloo's threads, which then needs the GIL to free its
        tensors. Torch 2.5 holds the GIL while it waits for those threads to end, and hangs.
        """
        try:
            if dist.get_rank() != 0:
                self._send(value, 0)
                return list(self._receive(0))
            # Backwards, so that we hear from the ranks that watch a builder before we wait for it.
            others = range(dist.get_world_size() - 1, 0, -1)
            values = [value, *reversed([self._receive(rank) for rank in others])]
            for rank in others:
                self._send(values, rank)
            return values
        except RuntimeError as error:
            cause = str(error)
        # Raised out here, because gloo's traceback would keep the group's connections open.
        raise RuntimeError(
            f"{self._failed}: another rank died or stopped answering. Gloo said: {cause}"
        )

    def close(self) -> None:
        """Close the connections, which also wakes the ranks that are waiting for this one."""
        dist.destroy_process_group(self._group)
        del self._group

    def _send(self, value: object, rank: int) -> None:
        dist.send_object_list([value], rank, self._group)

    def _receive(self, rank: int) -> Any:
        values = [None]
        dist.recv_object_list(values, rank, self._group)
        return values[0]


def build_once(
    build: Callable[[], T],
    to_records: Callable[[T], Iterable[Any]],
    load: Callable[[ReadableFile], R],
    call: str,
    alone: Callable[[T], R] | None = None,
) -> R:
    """The work of the public function named `call`. No rank returns until all have run `load`.

    A job of one rank uses `alone`, if that is given, and needs no file.
    """
    if not callable(build):
        raise TypeError(
            f"shmpool: {call} takes a function that returns the data, not a"
            f" {type(build).__name__}. Pass the function without calling it."
        )

    def records() -> Iterator[Any]:
        yield from to_records(build())

    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return _fill_once(records(), load, call)
    return alone(build()) if alone else load(file.of(records(), _kind_of(call)))


def _kind_of(call: str) -> str:
    return call.rpartition(".")[0] or "dataset's copy"


def _fill_once(records: Iterable[Any], load: Callable[[ReadableFile], R], call: str) -> R:
    """Load this machine's sealed file. Only its builder iterates over `records`."""
    failed = f"shmpool could not finish {call}"
    with contextlib.closing(_Group(failed)) as group:
        own = file.create()
        offer = _Offer(dist.get_rank(), _machine(), own.path, Identity.of(own.fd))
        builder = next(other for other in group.exchange(offer) if other.machine == offer.machine)
        found: ReadableFile | None = own
        try:
            if builder == offer:
                file.fill(own, records, _kind_of(call))
            else:
                found = _wait_for(builder)
            if found is not None and os.fstat(found.fd).st_size:  # or the builder has raised
                result = load(found)
        except Exception:
            with contextlib.suppress(RuntimeError):  # this rank's own error says more
                group.exchange(traceback.format_exc())
            raise
        if found is None:
            # No exchange: children of the dead builder may be keeping its connections open.
            raise RuntimeError(
                f"{failed}: rank {builder.rank} died while it was running build(). If it was"
                " killed for lack of memory, fill a SharedList from a generator, so that the items"
                " never exist all at once."
            )
        for rank, failure in enumerate(group.exchange("")):
            if failure:
                raise RuntimeError(f"{failed}, because rank {rank} raised:\n{failure}")
        return result


def _machine() -> tuple[object, ...]:
    """Equal for ranks that can open each other's descriptors, so not across containers."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    links = [Path("/proc/self/ns", kind) for kind in ("pid", "user")]
    spaces = [os.readlink(link) for link in links if link.is_symlink()]
    return socket.gethostname(), boot, *spaces, os.geteuid(), os.getegid()


def _wait_for(builder: _Offer) -> ReadableFile | None:
    """Return the builder's file once it is sealed, or None if the builder dies first."""
    found = reopen(builder.path, builder.identity)
    while found is not None and not sealed_files.is_sealed(found):
        time.sleep(_POLL_SECONDS)
        try:  # A builder keeps its descriptor until the last exchange.
            found = reopen(builder.path, builder.identity)
        except PermissionError:  # the kernel denies an exiting process's, before it removes them
            return None
    return found
