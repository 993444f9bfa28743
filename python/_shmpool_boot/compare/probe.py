"""The wrappers around torch's loaders, which are the same on both sides of a comparison."""

import functools
import itertools
import json
import os
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.multiprocessing
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import seeds
from .digest import digest
from .recorder import Recorder

Method = Callable[..., Any]

_ORIGIN, _EPOCH = "_shmpool_compare_origin", "_shmpool_compare_epoch"
_NOT_THE_PROGRAM = "-packages/", "<frozen ", os.path.dirname(os.__file__), os.path.dirname(__file__)
_LONGEST_FOLDER = 80  # for the address of a socket


def install() -> None:
    orders = types.SimpleNamespace(**json.loads(os.environ["_SHMPOOL_COMPARE_ORDERS"]))
    os.listdir(orders.folder)  # this fails first in another user's process, which cannot report
    if len(orders.folder) < _LONGEST_FOLDER:  # a killed job would leave its sockets behind
        vars(torch.multiprocessing.current_process())["_config"].setdefault(
            "tempdir", orders.folder
        )
    seeds.install()
    probe = _Probe(orders)
    probe.watch(DataLoader)
    _wrap(_BaseDataLoaderIter, "__next__", probe.next)
    if orders.lists_samples:
        _wrap(_BaseDataLoaderIter, "__init__", probe.list_samples)

    def init_subclass(cls: Any, /, **options: Any) -> None:
        """Some loaders, such as torchdata's, never call the methods of their base class."""
        super(DataLoader, cls).__init_subclass__(**options)
        probe.watch(cls)

    DataLoader.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment, method-assign]
    if os.environ["_SHMPOOL_COMPARE_SIDE"] == "stock":
        _wrap(torch.multiprocessing, "set_sharing_strategy", _unless_shmpool)


class _Probe:
    def __init__(self, orders: Any) -> None:
        self._orders = orders
        self._epochs = itertools.count()
        self._begin_process()
        os.register_at_fork(after_in_child=self._begin_process)

    def _begin_process(self) -> None:
        self._recorder = Recorder(self._orders)
        self._fetching: set[int] = set()  # the threads that are inside next()

    def watch(self, kind: type) -> None:
        for name, wrapper in (("__init__", self._init), ("__iter__", self._iter)):
            if name in vars(kind):
                _wrap(kind, name, wrapper)

    def _init(self, original: Method, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        callers = list(traceback.walk_stack(sys._getframe(2)))
        frame, line = next((each for each in callers if _is_the_programs(each[0])), callers[0])
        place = f"{os.path.basename(frame.f_code.co_filename)}:{line}"
        vars(loader)[_ORIGIN] = self._recorder.origin(place)

    def _iter(self, original: Method, loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside_a_dataset() or "num_workers" not in vars(loader):
            return original(loader, *args, **kwargs)
        in_order = vars(loader).setdefault("_shmpool_in_order", getattr(loader, "in_order", True))
        self._adjust(loader)
        began = time.perf_counter()
        iterator = original(loader, *args, **kwargs)
        took = time.perf_counter() - began  # it counts as a wait for the first batch
        if isinstance(iterator, _BaseDataLoaderIter):
            number = self._recorder.number_of(loader, vars(loader).get(_ORIGIN, ("", 0)), in_order)
            vars(iterator)[_EPOCH] = {"loader": number, "epoch": next(self._epochs), "iter": took}
        return iterator

    def list_samples(self, original: Method, iterator: Any, loader: Any, /) -> None:
        original(iterator, loader)
        if isinstance(loader.dataset, IterableDataset) and not self._is_inside_a_dataset():
            iterator._collate_fn = _Listing(iterator._collate_fn, iterator._auto_collation)

    def next(self, original: Method, iterator: Any, /) -> Any:
        has_list = isinstance(vars(iterator).get("_collate_fn"), _Listing)
        epoch = vars(iterator).get(_EPOCH)
        if epoch is None or self._is_inside_a_dataset():
            return original(iterator)[0] if has_list else original(iterator)
        self._recorder.hold_if_done()
        self._fetching.add(threading.get_ident())
        event, batch, samples = "end", None, "[]"
        began = time.perf_counter() - epoch.pop("iter", 0)
        try:
            batch, samples = original(iterator) if has_list else (original(iterator), samples)
            event = "batch"
            return batch
        finally:
            self._fetching.discard(threading.get_ident())
            self._recorder.note(event, batch, began=began, samples=samples, **epoch)

    def _is_inside_a_dataset(self) -> bool:
        return get_worker_info() is not None or threading.get_ident() in self._fetching

    def _adjust(self, loader: Any) -> None:
        if self._orders.checks:
            loader.in_order = True  # or timing would decide which worker draws for which batch
        if self._orders.workers is not None:
            loader.num_workers = self._orders.workers
            if self._orders.workers == 0:
                loader.timeout = 0
            else:
                loader.prefetch_factor = loader.prefetch_factor or 2


class _Listing(NamedTuple):
    """A collate_fn that gives the digests of a batch's samples beside the batch."""

    collate_fn: Method
    is_batched: bool

    def __call__(self, data: Any) -> tuple[Any, str]:
        listed = json.dumps([digest(each, 32)[0] for each in (data if self.is_batched else [data])])
        return self.collate_fn(data), listed


def _is_the_programs(frame: Any) -> bool:
    is_main = frame.f_globals.get("__name__") == "__main__"
    return is_main or not any(part in frame.f_code.co_filename for part in _NOT_THE_PROGRAM)


def _unless_shmpool(original: Method, new_strategy: str) -> None:
    if new_strategy != "shmpool":
        original(new_strategy)


def _wrap(owner: Any, name: str, wrapper: Method) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
