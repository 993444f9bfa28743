"""The patches that make loaders use the pool."""

from .. import _compat
from .._loader import fork_server, iterators, worker
from .patch import Patch, within

_LOADER = "torch.utils.data:DataLoader"
_BASE_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_ITERATOR = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter"

PATCHES = (
    Patch(
        _BASE_ITERATOR + ".__init__",
        iterators.noting_iterator,
        "Decides, once for each iterator, whether it uses the pool.",
        (
            *within(_BASE_ITERATOR + "#", "_num_workers _dataset _pin_memory _timeout"),
            _BASE_ITERATOR + "#_auto_collation",
            *within(_ITERATOR + "#", "_workers _index_queues"),
            *(f"torch.utils.data._utils.worker:_worker_loop#{name}" for name in worker.ARGUMENTS),
            *within(_ITERATOR + "#", "_worker_result_queue _workers_done_event"),
            *([_ITERATOR + "#_in_order"] if _compat.exists(_LOADER + "#in_order") else []),
            "multiprocessing.context:Process._start_method",
            "multiprocessing.synchronize:Event#_flag",
            *within("multiprocessing.synchronize:Semaphore#", "_semlock _get_value"),
            *within("multiprocessing.queues:Queue#", "_is_zero _reader _writer _sem"),
            "multiprocessing.connection:_WaitSelector",
            *within("torch._utils:ExceptionWrapper#", "exc_msg exc_type"),
            "torch._utils:ExceptionWrapper.reraise",
        ),
    ),
    Patch(_BASE_ITERATOR + "._reset", iterators.resetting, "Notes the start of an epoch."),
    Patch(_BASE_ITERATOR + ".__next__", iterators.timing, "Notes how long the loop waits."),
    Patch(
        _ITERATOR + "._try_get_data",
        None,
        "Waits for a result, and names the cause of a death or a stall. The same method of"
        " another class of iterator, such as torchdata's, is patched on its first use.",
        within(_ITERATOR + "#", "_data_queue _task_info _rcvd_idx _workers_status"),
    ),
    Patch(
        _ITERATOR + "._shutdown_workers",
        None,
        "Drops the unread batches. Other classes of iterator are patched in the same way.",
    ),
    Patch(
        "torch.utils.data._utils.signal_handling:_set_worker_pids",
        iterators.hiding_workers,
        "Keeps torch's `SIGCHLD` handler from raising a worker's death outside `next()`.",
    ),
    Patch(
        "torch.utils.data._utils.pin_memory:_pin_memory_loop",
        iterators.noting_pin_error,
        "Keeps the exception that ends the pin-memory thread.",
    ),
)

LAUNCH = (
    Patch(
        "multiprocessing.forkserver:connect_to_new_process",
        fork_server.patch_connect,
        "Asks the loaders' own fork server for a worker, and the program's for any other child.",
    ),
)
