"""How a worker that is not a fork gets its arguments: in files, so that the trainer need not wait.

Python writes a child's arguments into a pipe, which the child reads only after its imports.
"""

import pickle
from multiprocessing import context, reduction
from typing import Any

from .. import _core, _sealed
from .._descriptor import ReadableFile
from .._runtime import runtime
from . import collector, snapshot

# They are pickled together, since the functions may refer to the dataset.
_COMMON = ("dataset", "collate_fn", "init_fn")
# From torch 2.14 on, the dataset comes in a list, which the worker empties.
_HOLDER = "dataset_holder"


class Common:
    """What the workers of one iterator have in common, while they are being started."""

    def __init__(self) -> None:
        self._kept: tuple[list[Any], snapshot.Snapshot] | None = None

    def snapshot_for(self, child: Any, values: dict[str, Any]) -> snapshot.Snapshot | None:
        if self._kept and list(map(id, self._kept[0])) == list(map(id, values.values())):
            return self._kept[1]
        passed, messages = len(child._fds), runtime.messages_sealed
        taken = snapshot.take(values)
        if taken is None:
            del child._fds[passed:]
        # A reducer that has asked for a descriptor or made a message has served this child alone.
        elif (len(child._fds), runtime.messages_sealed) == (passed, messages):
            self._kept = list(values.values()), taken
        return taken


class Arguments(dict[str, Any]):
    """Those of a worker's loop, by name. They are unpickled as a plain dict."""

    def __init__(self, arguments: dict[str, Any], common: Common) -> None:
        super().__init__(arguments)
        self._common = common
        self._passed: list[object] = []  # their descriptors must stay open until the child exists

    def __reduce__(self) -> tuple[Any, ...]:
        child, own = context.get_spawning_popen(), dict(self)
        if own.get(_HOLDER):
            own["dataset"], own[_HOLDER] = own[_HOLDER][0], None
        taken = None
        if "dataset" in own and _pickles_as_stock(child):
            taken = self._common.snapshot_for(child, {name: own.pop(name) for name in _COMMON})
        if taken is None:
            return dict, (dict(self),)
        file = _sealed.create("shmpool-arguments")
        self._passed += file, taken
        duplicates = [reduction.DupFd(each.fd) for each in (file, taken.pickled, taken.copies)]
        writer = _sealed.Writer(file)
        try:
            with writer:
                reduction.dump((own, taken.parts), writer)
        except _core.Shortage as shortage:
            raise runtime.no_room(
                shortage, "write {} of a worker's arguments", writer.size
            ) from None
        return _load, tuple(duplicates)


def _pickles_as_stock(child: object) -> bool:
    """A program that has put in a pickler of its own, such as dill's, keeps it."""
    pickler = reduction.ForkingPickler
    return (
        type(child).__module__.startswith("multiprocessing.popen_")
        and reduction.dump.__module__ == pickler.__module__ == reduction.__name__
        and not hasattr(pickler, "reducer_override")
    )


def _load(*duplicates: Any) -> dict[str, Any]:
    file, pickled, copies = (ReadableFile(each.detach()) for each in duplicates)
    with collector.paused_for_loading():
        own, parts = pickle.load(_sealed.read(file))
        arguments = {**own, **snapshot.load(snapshot.Snapshot(pickled, copies, parts))}
    if _HOLDER in arguments:
        arguments[_HOLDER] = [arguments.pop("dataset")]
    return arguments
