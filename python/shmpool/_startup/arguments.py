"""How a worker that is not a fork gets its arguments: in files, so that the trainer need not wait.

Python writes a child's arguments into a pipe, which the child reads only after its imports.
"""

import os
import pickle
from multiprocessing import context, reduction
from typing import Any

from .._base import _core, sealed_files
from .._base.descriptors import Descriptor, ReadableFile
from .._base.runtime import runtime
from . import collector, snapshot

# They are pickled together, since the functions may refer to the dataset.
_COMMON = ("dataset", "collate_fn", "init_fn")
# From torch 2.14 on, the dataset comes in a list, which the worker empties.
_HOLDER = "dataset_holder"
# A pipe takes 64 KiB, and the rest of a process's description needs some of that.
_FITS_A_PIPE = 48 << 10


class Readers:
    """The workers whose dataset is so large that stock's ``iter(loader)`` would wait for them.

    Each sets a byte of a file once it has read the dataset.
    """

    def __init__(self) -> None:
        self._file: Descriptor | None = None
        self._expected: list[int] = []

    def expect(self, worker_id: int) -> Descriptor:
        with runtime.lock:
            self._file = self._file or Descriptor(_core.memfd("shmpool-readers"))
            self._expected.append(worker_id)
            return self._file

    def unfinished(self) -> list[int]:
        if (file := self._file) is None:
            return []
        self._expected = [each for each in self._expected if os.pread(file.fd, 1, each) != b"1"]
        return self._expected


class Arguments(dict[str, Any]):
    """Those of a worker's loop, by name. They are unpickled as an ordinary dict."""

    def __init__(
        self, arguments: dict[str, Any], series: snapshot.Series, readers: Readers
    ) -> None:
        super().__init__(arguments)
        self._series, self._readers = series, readers

    def __reduce__(self) -> tuple[Any, ...]:
        child: Any = context.get_spawning_popen()
        own = dict(self)
        if own.get(_HOLDER):
            own["dataset"], own[_HOLDER] = own[_HOLDER][0], None
        taken = None
        if "dataset" in own and _pickles_as_stock(child):
            passed = len(child._fds)
            taken = self._series.next({name: own.pop(name) for name in _COMMON})
            if taken is None:  # a child cannot be passed one descriptor twice
                del child._fds[passed:]
        if taken is None:
            return dict, (dict(self),)
        file = sealed_files.create("shmpool-arguments")
        self._passed = file, taken  # their descriptors must stay open until the child exists
        duplicates = [reduction.DupFd(each.fd) for each in (file, taken.pickled)]
        writer = sealed_files.Writer(file)
        with writer:
            reduction.dump((own, taken.parts), writer)
        is_large = taken.size + writer.size > _FITS_A_PIPE
        readers = self._readers.expect(self["worker_id"]) if is_large else None
        vars(child)["shmpool_memmaps"] = taken.memmaps  # the child opens their descriptors later
        # A spawned worker frees its dataset as it ends, and so may close what that has opened.
        freezes = taken.is_plain and child.method == "forkserver"
        return _load, (duplicates, taken.is_plain, readers, freezes)


def _pickles_as_stock(child: object) -> bool:
    """A program that has put in a pickler of its own, such as dill's, keeps it."""
    pickler = reduction.ForkingPickler
    return (
        type(child).__module__.startswith("multiprocessing.popen_")
        and reduction.dump.__module__ == pickler.__module__ == reduction.__name__
        and not hasattr(pickler, "reducer_override")
    )


def _load(
    duplicates: list[Any], is_shared: bool, readers: Descriptor | None, freezes: bool
) -> dict[str, Any]:
    def on_read() -> None:
        if readers is not None:
            os.pwrite(readers.fd, b"1", own["worker_id"])

    file, pickled = (ReadableFile(each.detach()) for each in duplicates)
    with collector.paused_for_loading(freezes):
        own, parts = pickle.load(sealed_files.Reader(file).buffered())
        arguments = {**own, **snapshot.load(pickled, parts, is_shared, on_read)}
    if _HOLDER in arguments:
        arguments[_HOLDER] = [arguments.pop("dataset")]
    return arguments
