"""Recognising a process that is about to start as a loader's worker, and making it use the pool."""

import contextlib
import functools
import inspect
import multiprocessing
from collections.abc import Iterator
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Event
from typing import Any

from .._base import descriptors, patching, pools
from .._base.errors import OutOfSharedMemoryError
from .._base.patching import Function, within
from .._base.runtime import runtime
from .._multiprocessing import processes
from .._startup import collector, fork_server, generators, snapshot
from .._startup.arguments import Arguments
from . import iterators, registry, shutdown, worker
from .session import LoaderSession

_ARGUMENTS = "collate_fn data_queue done_event index_queue init_fn worker_id"

patching.relies_on("loader", *within("torch.utils.data._utils.worker:_worker_loop#", _ARGUMENTS))


@contextlib.contextmanager
def _around_start(process: Any) -> Iterator[None]:
    process._config.pop("shmpool_worker", None)  # inherited, if this process is a worker
    loop = getattr(process, "_target", None)
    arguments = _arguments_of(loop, process) if patching.applied.get("loader") else None
    if arguments is None or (session := _session_for(arguments)) is None:
        yield
        return
    worker_id = arguments["worker_id"]
    session.group.add(worker_id, process)
    shutdown.end_at_exit(process)
    descriptors.keep_pipe_open(arguments["index_queue"])  # the iterator's finalizer writes to it
    arguments.update(data_queue=None, done_event=None)
    method = process._start_method or multiprocessing.get_start_method()
    process._config["shmpool_worker"] = worker.EarlyStart(session.config, worker_id)
    try:
        with contextlib.ExitStack() as stack:
            if method == "fork":
                generators.import_numpy_random()
                stack.enter_context(collector.forking_a_worker())
            elif patching.applied.get("launch"):
                if method == "forkserver":
                    stack.enter_context(fork_server.starting_a_worker())
                arguments = Arguments(arguments, _snapshots(session, arguments), session.readers)
            process._target, process._kwargs = worker.run, {}
            process._args = session.config, loop, arguments
            yield
    except BaseException:  # its traceback keeps the process, which must not keep the dataset's copy
        session.snapshots = None
        process._args, arguments = (), {}
        raise
    finally:
        del process._config["shmpool_worker"]


def _arguments_of(loop: Any, process: Any) -> dict[str, Any] | None:
    """By name, if the process is to run a worker's loop."""
    if getattr(loop, "__name__", None) != "_worker_loop":
        return None
    arguments = dict(zip(_parameters_of(loop), process._args, strict=False))
    is_all_named = len(arguments) == len(process._args)
    arguments.update(process._kwargs)
    return arguments if is_all_named and arguments.keys() >= {*_ARGUMENTS.split()} else None


@functools.lru_cache(8)
def _parameters_of(loop: Function) -> list[str]:
    """Their order differs between releases."""
    found = inspect.signature(loop).parameters.values()
    return [each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD]


def _session_for(arguments: dict[str, Any]) -> LoaderSession | None:
    for iterator in registry.iterators():
        if getattr(iterator, "_worker_result_queue", None) is arguments["data_queue"]:
            return LoaderSession.of(iterator) or _open_session(iterator, arguments)
    return None


def _open_session(iterator: Any, arguments: dict[str, Any]) -> LoaderSession | None:
    has_queues = all(isinstance(arguments[name], Queue) for name in ("data_queue", "index_queue"))
    has_event = isinstance(getattr(iterator, "_workers_done_event", None), Event)
    if not (has_queues and has_event and iterators.patch_class_of(iterator)):
        return None
    settings = runtime.settings()
    try:
        pool = pools.open_batch_pool(settings)
    except OutOfSharedMemoryError as error:
        if not settings.size_is_default or error.limit != "file_size":
            raise
        registry.remove(iterator)
        runtime.warn_once("ulimit -f", lambda: "the pool is off, because ulimit -f is under 4 MiB.")
        return None
    runtime.choice.settings = runtime.choice.settings or settings
    runtime.has_run_a_loader = True
    settings = settings._replace(directory=runtime.batch_directory)
    return LoaderSession(iterator, pool, settings, with_state="worker_state" in arguments)


def _snapshots(session: LoaderSession, arguments: dict[str, Any]) -> snapshot.Series:
    """The session keeps them only until its last worker has started."""
    workers = arguments.get("num_workers", 0)
    series = session.snapshots or snapshot.Series(workers)
    session.snapshots = series if arguments["worker_id"] + 1 < workers else None
    return series


processes.around_start.append(_around_start)
