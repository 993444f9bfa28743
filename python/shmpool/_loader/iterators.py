"""The patches to torch's loader iterators.

Classes are patched in place, because libraries keep references to them and subclass them.
"""

from time import monotonic
from typing import Any

from torch.utils.data import _utils

from .._base import patching, private_names
from .._base.patching import Function, patch, within
from .._base.runtime import runtime
from .._share.dataset import share_for_loader
from . import registry, watchers
from .receiver import BatchReceiver
from .session import LoaderSession

BASE = "torch.utils.data.dataloader:_BaseDataLoaderIter"
ITERATOR = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter"

patching.relies_on(
    "loader",
    *within(BASE + "#", "_num_workers _dataset _pin_memory _timeout _auto_collation"),
    *within(ITERATOR + "#", "_workers _index_queues _worker_result_queue _workers_done_event"),
    *within(ITERATOR + "#", "_data_queue _task_info _rcvd_idx _workers_status _shutdown"),
    *[ITERATOR + "#_in_order"] * private_names.exists("torch.utils.data:DataLoader#in_order"),
    "multiprocessing.context:Process._start_method",
    "multiprocessing.synchronize:Event#_flag",
    *within("multiprocessing.synchronize:Semaphore#", "_semlock _get_value"),
    *within("multiprocessing.queues:Queue#", "_is_zero _reader _writer _sem"),
    "multiprocessing.connection:_WaitSelector",
    *within("torch._utils:ExceptionWrapper", "#exc_msg #exc_type .reraise"),
)


def patch_class_of(iterator: object) -> bool:
    """Each class, torch's or torchdata's, is patched when it is first seen, if it fits."""
    kinds = [kind for kind in type(iterator).__mro__ if "_try_get_data" in vars(kind)]
    functions = patch_try_get_data, patch_shutdown_workers
    return bool(kinds) and patching.apply_to_class(kinds[-1], "loader", functions)


@patch("loader", BASE + ".__init__")
def patch_init(self: Any, loader: Any, *args: Any, original: Function, **kwargs: Any) -> None:
    """Decides, once for each iterator, whether it uses the pool."""
    began = monotonic()
    original(self, loader, *args, **kwargs)
    if runtime.choice.on:  # another thread may switch it while the workers are starting
        setattr(self, watchers.ATTRIBUTE, watcher := watchers.makers[0](self, loader, began))
        watcher.note_sampler(began)  # of the original, only iter(sampler) can take long
        if self._num_workers > 0:
            _share_if_asked(self, loader)
            registry.running[self] = None


def _share_if_asked(iterator: Any, loader: Any) -> None:
    try:
        if runtime.settings().share:
            iterator._dataset = share_for_loader(loader, iterator._dataset)
    except BaseException:
        iterator._shutdown = True  # it has no workers, and its finalizer must not look for them
        raise


@patch("loader", BASE + "._reset")
def patch_reset(self: Any, *args: Any, original: Function, **kwargs: Any) -> None:
    """Notes the start of an epoch."""
    if (session := LoaderSession.of(self)) is not None:
        session.begin_epoch(self)
    elif self._num_workers > 0 and self in registry.running:
        runtime.warn_once("unknown worker", lambda: _UNKNOWN_WORKER)
    began = monotonic()
    original(self, *args, **kwargs)
    if (watcher := getattr(self, watchers.ATTRIBUTE, None)) is not None:
        watcher.note_sampler(began)


@patch(
    "loader",
    ITERATOR + "._try_get_data",
    only="_data_queue _workers _workers_status _mark_worker_as_unavailable _",
    is_automatic=False,
)
def patch_try_get_data(
    self: Any, timeout: float = _utils.MP_STATUS_CHECK_INTERVAL, *, original: Function
) -> Any:
    """Waits for a result, and names the cause of a death or a stall. The same method of another
    class of iterator, such as torchdata's, is patched on its first use.
    """
    session = LoaderSession.of(self)
    return original(self, timeout) if session is None else session.wait(self, timeout)


@patch("loader", ITERATOR + "._shutdown_workers", is_automatic=False)
def patch_shutdown_workers(self: Any, *, original: Function, is_finalizing: Function) -> None:
    """Drops the unread batches. Other classes of iterator are patched in the same way."""
    session = None if is_finalizing() else LoaderSession.of(self)
    if session is None:
        original(self)
        return
    try:
        session.end_epoch()
        if not _utils.python_exit_status:
            session.wait_for_starts()
    finally:
        try:
            original(self)
        finally:
            session.close()


@patch("loader", "torch.utils.data._utils.signal_handling:_set_worker_pids")
def patch_set_worker_pids(key: int, pids: tuple[int, ...], *, original: Function) -> None:
    """Keeps torch's `SIGCHLD` handler from raising a worker's death outside `next()`."""
    is_ours = any(id(each) == key and LoaderSession.of(each) for each in registry.iterators())
    original(key, () if is_ours else pids)


@patch("loader", "torch.utils.data._utils.pin_memory:_pin_memory_loop")
def patch_pin_memory_loop(in_queue: Any, *args: Any, original: Function, **kwargs: Any) -> None:
    """Keeps the exception that ends the pin-memory thread, as the cause of the loop's error."""
    try:
        original(in_queue, *args, **kwargs)
    except BaseException as error:
        if isinstance(in_queue, BatchReceiver):
            in_queue.pin_error = error
        raise


_UNKNOWN_WORKER = (
    "a loader runs workers that shmpool does not recognise, because it has a worker function, a way"
    " of waiting or a multiprocessing library of its own. Its batches go through an ordinary queue,"
    " which is slower, and its failures are not explained."
)
