"""Whether this release of torch has what shmpool relies on. Checked before anything is patched."""

import inspect
import operator

import torch

WORKER_ARGUMENTS = ("data_queue", "done_event", "index_queue", "init_fn", "worker_id")

_NAMES = (
    "UntypedStorage._get_shared_fd",
    "UntypedStorage._new_shared",
    "UntypedStorage._new_shared_fd_cpu",
    "UntypedStorage._new_using_fd_cpu",
    "UntypedStorage._share_fd_cpu_",
    "UntypedStorage._share_filename_cpu_",
    "UntypedStorage._shared_incref",
    "_C.StorageBase.is_shared",
    "_tensor._rebuild_from_type_v2",
    "_utils.ExceptionWrapper.reraise",
    "_utils._rebuild_tensor_v2",
    "_utils._rebuild_tensor_v3",
    "multiprocessing._all_sharing_strategies",
    "multiprocessing._sharing_strategy",
    "multiprocessing.reductions.StorageWeakRef.expired",
    "multiprocessing.reductions.shared_cache",
    "multiprocessing.reductions.rebuild_storage_filename",
    "multiprocessing.reductions.reduce_storage",
    "storage._share_memory_lock_protected",
    "utils.data._utils.pin_memory._pin_memory_loop",
    "utils.data._utils.signal_handling._error_if_any_worker_fails",
    "utils.data._utils.worker._worker_loop",
    "utils.data.dataloader._BaseDataLoaderIter._reset",
    "utils.data.dataloader._MultiProcessingDataLoaderIter._get_data",
)


def require() -> None:
    for name in _NAMES:
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            raise _misfit(f"torch.{name}") from None
    parameters = inspect.signature(torch.utils.data._utils.worker._worker_loop).parameters
    for name in WORKER_ARGUMENTS:
        if name not in parameters:
            raise _misfit(f"the {name} argument of torch's _worker_loop")


def _misfit(piece: str) -> RuntimeError:
    return RuntimeError(
        f"shmpool cannot work with torch {torch.__version__}: it needs {piece}, which is missing."
        " Upgrade torch-shmpool, or use a torch release that it is tested with."
    )
