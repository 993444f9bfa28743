"""The patches to torch's loader iterators, and taking over a worker as it starts.

Classes are patched in place, because libraries keep references to them and subclass them.
"""

import contextlib
import inspect
import multiprocessing
import sys
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Event
from typing import Any

from torch.utils.data import _utils

from .. import _core, _descriptor, _errors
from .._diagnostics.epochs import Epochs, UnusedPoolNotice
from .._runtime import runtime
from . import collector, ending, fork_server, generators, snapshot, worker
from .arguments import Arguments
from .inbox import Inbox
from .link import Iterators, Link


class _Parameters(dict[Callable[..., Any], list[str]]):
    """Of each worker function. Their order differs between releases."""

    def __missing__(self, loop: Callable[..., Any]) -> list[str]:
        found = inspect.signature(loop).parameters.values()
        names = [each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD]
        return self.setdefault(loop, names)


class _Starting(weakref.WeakKeyDictionary[Link, snapshot.Series]):
    """The loaders that have more workers to start."""


def noting_iterator(stock: Callable[..., Any]) -> Callable[..., Any]:
    def __init__(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, loader, *args, **kwargs)
        if runtime.choice.on:
            Epochs.attach(self, loader)
        if self._num_workers > 0:
            # Decided once, since another thread may switch while the workers are starting.
            runtime.part(Iterators)[self] = runtime.choice.on
        elif runtime.choice.on and not runtime.in_worker:
            runtime.part(UnusedPoolNotice)

    return __init__


def resetting(stock: Callable[..., Any]) -> Callable[..., Any]:
    def _reset(self: Any, *args: Any, **kwargs: Any) -> None:
        if (link := Link.of(self)) is not None:
            link.begin_epoch()
        elif runtime.part(Iterators).get(self):
            _warn_of_unknown_worker()
        stock(self, *args, **kwargs)

    return _reset


def timing(stock: Callable[..., Any]) -> Callable[..., Any]:
    def __next__(self: Any) -> Any:
        epochs = Epochs.of(self)
        return stock(self) if epochs is None else epochs.next(stock, self)

    return __next__


def waiting(stock: Callable[..., Any]) -> Callable[..., Any]:
    def _try_get_data(self: Any, timeout: float = _utils.MP_STATUS_CHECK_INTERVAL) -> Any:
        link = Link.of(self)
        return stock(self, timeout) if link is None else link.wait(self, timeout)

    return _try_get_data


def hiding_workers(stock: Callable[..., Any]) -> Callable[..., Any]:
    def _set_worker_pids(key: int, pids: tuple[int, ...]) -> None:
        is_ours = _link_by_id(key) is not None
        stock(key, () if is_ours else pids)

    return _set_worker_pids


def closing_link(stock: Callable[..., Any]) -> Callable[..., Any]:
    is_finalizing = sys.is_finalizing  # by then, this module's names may be gone

    def _shutdown_workers(self: Any) -> None:
        link = None if is_finalizing() else Link.of(self)
        if link is None:
            stock(self)
            return
        try:
            link.end_epoch()
            if not _utils.python_exit_status:
                link.wait_for_starts()
        finally:
            try:
                stock(self)
            finally:
                link.close()

    return _shutdown_workers


def noting_pin_error(stock: Callable[..., Any]) -> Callable[..., Any]:
    def _pin_memory_loop(in_queue: Any, *args: Any, **kwargs: Any) -> None:
        try:
            stock(in_queue, *args, **kwargs)
        except BaseException as error:
            if isinstance(in_queue, Inbox):
                in_queue.pin_error = error
            raise

    return _pin_memory_loop


@contextlib.contextmanager
def starting(process: Any) -> Iterator[None]:
    """Around the start of any process."""
    process._config.pop("shmpool_worker", None)  # inherited, if this process is a worker
    if (taken := take_over(process)) is None:
        yield
        return
    link, loop, arguments = taken
    worker_id, method = arguments["worker_id"], _start_method(process)
    process._config["shmpool_worker"] = worker.EarlyStart(link.route, worker_id)
    try:
        with contextlib.ExitStack() as stack:
            if method == "fork":
                generators.import_numpy_random()
                stack.enter_context(collector.forking_a_worker())
            elif runtime.patched_groups.get("launch"):
                if method == "forkserver":
                    stack.enter_context(fork_server.starting_a_worker())
                arguments = Arguments(arguments, _series(link, arguments), link.readers)
            process._target, process._kwargs = worker.run, {}
            process._args = link.route, loop, arguments
            yield
    except BaseException:  # its traceback keeps the process, which must not keep the dataset's copy
        runtime.part(_Starting).pop(link, None)
        process._args, arguments = (), {}
        raise
    finally:
        del process._config["shmpool_worker"]


def _series(link: Link, arguments: dict[str, Any]) -> snapshot.Series:
    workers = arguments.get("num_workers", 0)
    series = runtime.part(_Starting).pop(link, None) or snapshot.Series(workers)
    if arguments["worker_id"] + 1 < workers:
        runtime.part(_Starting)[link] = series
    return series


def take_over(process: Any) -> tuple[Link, Callable[..., None], dict[str, Any]] | None:
    """If the process is a loader's worker, add it to its link. Returns that, and its call."""
    loop: Any = getattr(process, "_target", None)
    if getattr(loop, "__name__", None) != "_worker_loop":
        return None
    arguments = dict(zip(runtime.part(_Parameters)[loop], process._args, strict=False))
    is_all_named = len(arguments) == len(process._args)
    arguments.update(process._kwargs)
    if not is_all_named or any(name not in arguments for name in worker.ARGUMENTS):
        return None
    link, iterators = None, runtime.part(Iterators)
    for iterator in iterators.alive():
        if getattr(iterator, "_worker_result_queue", None) is arguments["data_queue"]:
            link = Link.of(iterator) or (
                _link(iterator, arguments) if iterators[iterator] else None
            )
    if link is None:
        return None
    link.watch.add(arguments["worker_id"], process)
    runtime.part(ending.ExitGuard)
    _descriptor.keep_pipe_open(arguments["index_queue"])  # the iterator's finalizer writes to it
    arguments.update(data_queue=None, done_event=None)
    return link, loop, arguments


def _start_method(process: Any) -> str | None:
    return process._start_method or multiprocessing.get_start_method()


def _link(iterator: Any, arguments: dict[str, Any]) -> Link | None:
    queues = arguments["data_queue"], arguments["index_queue"]
    kinds = [kind for kind in type(iterator).__mro__ if "_try_get_data" in vars(kind)]
    event = getattr(iterator, "_workers_done_event", None)
    if not (kinds and isinstance(event, Event) and all(isinstance(each, Queue) for each in queues)):
        return None
    iterators = runtime.part(Iterators)
    settings = runtime.settings()
    try:
        pool = runtime.open_batch_pool(settings)
    except _errors.OutOfSharedMemoryError as error:
        shortage = error.__cause__
        if not settings.size_is_default or getattr(shortage, "limit", None) != "file_size":
            raise
        iterators[iterator] = False
        runtime.warn_once("ulimit -f", lambda: "the pool is off, because ulimit -f is under 4 MiB.")
        return None
    runtime.choice.settings = runtime.choice.settings or settings
    _patch_class(kinds[-1])
    try:
        settings = settings._replace(directory=runtime.batch_directory)
        return Link(iterator, pool, settings, with_state="worker_state" in arguments)
    except _core.Shortage as shortage:
        raise runtime.no_room(shortage, "add a loader to the pool", 0) from None


def _patch_class(kind: Any) -> None:
    """Each class of iterator, torch's or torchdata's, is patched when it is first seen."""
    if kind not in runtime.patched_iterators:
        runtime.patched_iterators.add(kind)
        kind._try_get_data = waiting(kind._try_get_data)
        kind._shutdown_workers = closing_link(kind._shutdown_workers)


def _link_by_id(key: int) -> Link | None:
    found = [each for each in runtime.part(Iterators).alive() if id(each) == key]
    return Link.of(found[0]) if found else None


def _warn_of_unknown_worker() -> None:
    runtime.warn_once(
        "unknown worker",
        lambda: (
            "a loader runs workers that shmpool does not recognise, because it has a worker"
            " function or a multiprocessing library of its own. Its batches go through an ordinary"
            " queue, which is slower, and its failures are not explained."
        ),
    )
