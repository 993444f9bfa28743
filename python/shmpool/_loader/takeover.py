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
from .._codec.messages import Call
from .._multiprocessing import processes
from .._startup import collector, fork_server, generators, snapshot
from .._startup.arguments import Arguments
from . import iterators, registry, shutdown, worker
from .session import LoaderSession

_ARGUMENTS = "collate_fn data_queue done_event index_queue init_fn worker_id"

patching.relies_on("loader", *within("torch.utils.data._utils.worker:_worker_loop#", _ARGUMENTS))


@contextlib.contextmanager
def _around_start(process: Any, early: list[object]) -> Iterator[None]:
    is_worker = processes.target_of(process).endswith(":_worker_loop")
    with runtime.lock:  # a loader may start its workers on several threads
        arguments = _arguments_of(process) if is_worker and registry.iterators() else None
        session = _session_for(arguments) if arguments else None
        if arguments and session:
            session.add_worker(arguments["worker_id"], process)
    if arguments is None or session is None:
        yield
        return
    loop, worker_id = process._target, arguments["worker_id"]
    shutdown.end_at_exit(process)
    descriptors.keep_pipe_open(arguments["index_queue"])  # the iterator's finalizer writes to it
    arguments.update(data_queue=None, done_event=None)
    method = process._start_method or multiprocessing.get_start_method()
    early.append(Call(worker.start_early, session.config, session.worker_watcher, worker_id))
    try:
        with contextlib.ExitStack() as stack:
            if method == "fork":
                generators.import_numpy_random()
                stack.enter_context(collector.forking_a_worker())
            elif patching.applied.get("launch"):
                if method == "forkserver":
                    stack.enter_context(fork_server.starting_a_worker())
                arguments = Arguments(arguments, _snapshots(session), session.readers)
            process._target, process._kwargs = worker.run, {}
            process._args = session.config, session.worker_watcher, loop, arguments
            yield
    except BaseException:  # its traceback keeps the process, which must not keep the dataset's copy
        session.snapshots = None
        process._args, arguments = (), {}
        raise


def _arguments_of(process: Any) -> dict[str, Any] | None:
    """By name, if they are those of a worker's loop."""
    if type(process._args) is not tuple or type(process._kwargs) is not dict:
        return None
    arguments = dict(zip(_parameters_of(process._target), process._args, strict=False))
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
        session, results = LoaderSession.of(iterator), arguments["data_queue"]
        if getattr(iterator, "_worker_result_queue", None) is results:
            return session or _open_session(iterator, arguments)
        # The loader has made this process before the start of its first one replaced the queue.
        if session is not None and getattr(results, "_sem", None) is session.config.unread:
            return session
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
        del registry.running[iterator]
        runtime.warn_once("ulimit -f", lambda: "the pool is off, because ulimit -f is under 4 MiB.")
        return None
    runtime.choice.settings = runtime.choice.settings or settings
    settings = settings._replace(directory=runtime.batch_directory)
    return LoaderSession(iterator, pool, settings, with_state="worker_state" in arguments)


def _snapshots(session: LoaderSession) -> snapshot.Series:
    """The session keeps them only until it has given them to every worker, in whatever order."""
    with runtime.lock:
        series = session.snapshots or snapshot.Series(session.config.workers)
        series.takers += 1
        session.snapshots = series if series.takers < session.config.workers else None
        return series


processes.around_start.append(_around_start)
