"""The wrappers around torch's loaders, which are the same on both sides of a comparison."""

import dataclasses
import functools
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.multiprocessing
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import seeds
from .recorder import Plan, Recorder

Method = Callable[..., Any]

_ORIGIN, _EPOCH = "_shmpool_compare_origin", "_shmpool_compare_epoch"
# These stand between a constructor and the line that a user would look for.
_WRAPPERS = ("typing", "lightning", "pytorch_lightning")


@dataclasses.dataclass
class _Epoch:
    loader: int
    number: int
    start_seconds: float  # which count towards the wait for its first batch


def install() -> None:
    plan = Plan(**json.loads(os.environ["_SHMPOOL_COMPARE_PLAN"]))
    Path(plan.folder, "installed").touch()  # first, since another user's process cannot report
    seeds.install()
    probe = _Probe(plan)
    probe.watch(DataLoader)
    _wrap(_BaseDataLoaderIter, "__next__", probe.next)

    def init_subclass(cls: Any, /, **options: Any) -> None:
        """Some loaders, such as torchdata's, never call the methods of their base class."""
        super(DataLoader, cls).__init_subclass__(**options)
        probe.watch(cls)

    DataLoader.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment, method-assign]
    if os.environ["_SHMPOOL_COMPARE_SIDE"] == "stock":
        _wrap(torch.multiprocessing, "set_sharing_strategy", _unless_shmpool)


class _Probe:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._epochs = itertools.count()
        self._begin_process()
        os.register_at_fork(after_in_child=self._begin_process)

    def _begin_process(self) -> None:
        self._recorder = Recorder(self._plan)
        self._fetching: set[int] = set()  # the threads that are inside next()

    def watch(self, kind: type) -> None:
        for name, wrapper in (("__init__", self._init), ("__iter__", self._iter)):
            if name in vars(kind):
                _wrap(kind, name, wrapper)

    def _init(self, original: Method, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        caller = sys._getframe(2)
        while caller.f_back and caller.f_globals.get("__name__", "").startswith(_WRAPPERS):
            caller = caller.f_back
        line = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        vars(loader)[_ORIGIN] = self._recorder.origin(line)

    def _iter(self, original: Method, loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside_a_dataset() or "num_workers" not in vars(loader):
            return original(loader, *args, **kwargs)
        self._recorder.hold_if_done()
        in_order = vars(loader).setdefault("_shmpool_in_order", getattr(loader, "in_order", True))
        self._adjust(loader)
        began = time.perf_counter()
        iterator = original(loader, *args, **kwargs)
        seconds = time.perf_counter() - began
        if isinstance(iterator, _BaseDataLoaderIter):
            number = self._recorder.number_of(loader, vars(loader).get(_ORIGIN, ("", 0)), in_order)
            vars(iterator)[_EPOCH] = _Epoch(number, next(self._epochs), seconds)
        return iterator

    def next(self, original: Method, iterator: Any, /) -> Any:
        epoch = vars(iterator).get(_EPOCH)
        if epoch is None or self._is_inside_a_dataset():
            return original(iterator)
        self._recorder.hold_if_done()
        self._fetching.add(threading.get_ident())
        began = time.perf_counter()
        try:
            batch = original(iterator)
        finally:
            self._fetching.discard(threading.get_ident())
        waited, epoch.start_seconds = time.perf_counter() - began + epoch.start_seconds, 0
        self._recorder.note(epoch.loader, epoch.number, waited, batch)
        return batch

    def _is_inside_a_dataset(self) -> bool:
        return get_worker_info() is not None or threading.get_ident() in self._fetching

    def _adjust(self, loader: Any) -> None:
        if self._plan.checks:
            loader.in_order = True  # or timing would decide which worker draws for which batch
        if self._plan.workers is not None:
            loader.num_workers = self._plan.workers
            if self._plan.workers == 0:
                loader.timeout = 0
            else:
                loader.prefetch_factor = loader.prefetch_factor or 2


def _unless_shmpool(original: Method, new_strategy: str) -> None:
    if new_strategy != "shmpool":
        original(new_strategy)


def _wrap(owner: Any, name: str, wrapper: Method) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
