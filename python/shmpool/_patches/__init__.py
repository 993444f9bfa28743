"""Every change that shmpool makes to torch and multiprocessing, and what each relies on.

The check that this release of torch fits, and the list in docs/patches.md, both come from here.
Patches stay for good, and pass straight through while the pool is off.
"""

import functools
import inspect
from multiprocessing.reduction import ForkingPickler

from torch.utils.data._utils import collate

from .. import _compat, _processes, _storage
from .._loader import worker
from .._queues import pipes, queues, tasks
from .._runtime import runtime
from .._transport import sharing
from . import launch, loader, watching
from .patch import Patch, within

_STORAGE = "torch:UntypedStorage."
_REDUCTIONS = "torch.multiprocessing.reductions:"
_ITERATOR = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter"
_QUEUE = "multiprocessing.queues:Queue"

PATCHES = (
    Patch(
        "torch.multiprocessing:set_sharing_strategy",
        None,
        "Accepts the name `shmpool`. Its code is swapped in place, for scripts that imported it"
        " by name before they imported shmpool.",
        within("torch.multiprocessing:", "_all_sharing_strategies _sharing_strategy"),
    ),
    Patch(
        _STORAGE + "_new_shared",
        _storage.new_shared,
        "Makes a new shared storage in a pool.",
        within(_STORAGE, "_cdata _weak_ref _free_weak_ref _new_with_weak_ptr"),
    ),
    Patch(
        _STORAGE + "share_memory_",
        _storage.share_memory,
        "Moves a private storage into the sharing pool, and leaves a pool's storage where it is.",
        ("torch:_C.StorageBase.is_shared",),
    ),
    Patch(_STORAGE + "is_shared", _storage.is_shared, "Is true of a pool's storage."),
    Patch(
        _STORAGE + "_share_fd_cpu_",
        _storage.moving_to_a_file("descriptor"),
        "Checks that `/dev/shm` has room, when torch's own way is used.",
        (_STORAGE + "_get_shared_fd", _REDUCTIONS + "StorageWeakRef.expired"),
    ),
    Patch(
        _STORAGE + "_share_filename_cpu_",
        _storage.moving_to_a_file("name"),
        "Does the same for the `file_system` strategy.",
    ),
    Patch(
        "torch:Tensor.share_memory_",
        _storage.moving_tensor_first,
        "Before torch 2.12 only: gives a tensor a pool's storage, if nothing else sees its own.",
        ("torch:_C._storage_Use_Count",),
        _compat.MOVES_ONLY_IF_UNSEEN,
    ),
    Patch(
        _REDUCTIONS + "reduce_tensor",
        _storage.moving_tensor_first,
        "Before torch 2.12 only: does the same for a tensor that is sent.",
        applies=_compat.MOVES_ONLY_IF_UNSEEN,
    ),
    Patch(
        _REDUCTIONS + "reduce_storage",
        sharing.storage_reducer,
        "Sends a storage as a handle.",
        (
            _STORAGE + "_shared_incref",
            *within(_REDUCTIONS, "shared_cache rebuild_storage_filename"),
        ),
    ),
    Patch(
        "multiprocessing.reduction:ForkingPickler.dumps",
        sharing.pickler_dumps,
        "Sends all the tensors of a message under one handle.",
        (
            "multiprocessing.reduction:ForkingPickler._extra_reducers",
            *within("torch:", "_neg_view _tensor._rebuild_from_type_v2"),
            *within("torch._utils:", "_rebuild_tensor_v2 _rebuild_tensor_v3"),
        ),
    ),
    Patch("multiprocessing.connection:Pipe", pipes.with_channels, "Opens the pipe's channels."),
    Patch(
        "multiprocessing.connection:Connection.send",
        pipes.sending,
        "Makes the channel the owner of the message.",
    ),
    Patch("multiprocessing.connection:Connection.close", pipes.closing, "Releases the channel."),
    Patch(
        "multiprocessing.connection:reduce_connection",
        pipes.connection_reducer,
        "Sends the channel along with the pipe's end.",
    ),
    Patch(
        "multiprocessing.connection:arbitrary_address",
        _processes.short_address,
        "Lets the sockets of a forkserver or a manager work in a `TMPDIR` of any length.",
    ),
    Patch(
        _QUEUE + ".put",
        queues.putting,
        "Pickles on the caller's thread, so that a shortage is raised there.",
        (
            "multiprocessing.queues:_ForkingPickler",
            *within("threading:Condition#", "_lock _waiters"),
            *within(_QUEUE + ".", "_start_thread _feed _on_queue_feeder_error"),
            *within(_QUEUE + "#", "_reader _writer _sem _wlock _closed _close"),
            *within(_QUEUE + "#", "_thread _buffer _notempty"),
        ),
    ),
    Patch(
        "multiprocessing.queues:JoinableQueue.put",
        queues.putting,
        "Does the same.",
        within("multiprocessing.queues:JoinableQueue#", "_cond _unfinished_tasks"),
    ),
    Patch(
        "multiprocessing.queues:SimpleQueue.put",
        queues.simple_putting,
        "Makes the channel the owner of the message.",
        within("concurrent.futures.process:", "_CallItem _ResultItem"),
    ),
    Patch(
        "multiprocessing.pool:Pool._handle_tasks",
        tasks.pool_task_handler,
        "Fails one task if its arguments cannot be received.",
    ),
    Patch(
        "multiprocessing.pool:Pool._get_sentinels",
        tasks.without_results,
        "Keeps the thread that replaces dead processes from spinning while a result is unread.",
        ("multiprocessing.pool:Pool#_outqueue",),
    ),
    Patch(
        "multiprocessing.process:BaseProcess.start",
        _processes.starting,
        "Passes on the strategy and the pools, and gives the worker of a loader or a `Pool` its"
        " stand-ins.",
        (
            "multiprocessing.pool:worker",
            "multiprocessing.context:Process._start_method",
            *within("multiprocessing.process:BaseProcess#", "_config _target _args _kwargs _popen"),
            *(f"torch.utils.data._utils.worker:_worker_loop#{name}" for name in worker.ARGUMENTS),
            *within(_ITERATOR + "#", "_worker_result_queue _workers_done_event"),
            "multiprocessing.synchronize:Event#_flag",
            *within("multiprocessing.synchronize:Semaphore#", "_semlock _get_value"),
            _QUEUE + "#_is_zero",
            "multiprocessing.connection:_WaitSelector",
            "torch._utils:ExceptionWrapper.reraise",
        ),
    ),
    Patch(
        "multiprocessing.util:spawnv_passfds",
        _processes.closing_childs_end,
        "Turns the death of a child that is reading its arguments from a hang into an error.",
        ("multiprocessing.popen_spawn_posix:Popen#_fds",),
    ),
    Patch(
        "torch.utils.data._utils.collate:collate_tensor_fn",
        _storage.stacking,
        "Makes default collate's output in the pool, in fewer steps than through `_new_shared`.",
        ("torch.utils.data._utils.collate:default_collate_fn_map",),
    ),
    *loader.PATCHES,
    *watching.PATCHES,
    *launch.PATCHES,
)


def check() -> None:
    """Raise RuntimeError unless every patch fits. Nothing is patched before this has passed."""
    for patch in PATCHES:
        for name in (patch.name, *patch.needs) if patch.applies else ():
            if not runtime.originals and not _compat.exists(name):
                raise _compat.misfit(name)


def apply() -> None:
    for patch in PATCHES:
        module, _, path = patch.name.partition(":")
        if patch.make is None or not patch.applies or patch.name in runtime.originals:
            continue
        parent, _, attribute = path.rpartition(".")
        owner = _compat.find(f"{module}:{parent}")
        found = inspect.getattr_static(owner, attribute)
        is_wrapped = isinstance(found, classmethod | staticmethod)
        stock = runtime.originals[patch.name] = found.__func__ if is_wrapped else found
        replacement = functools.wraps(stock)(patch.make(stock))
        setattr(owner, attribute, type(found)(replacement) if is_wrapped else replacement)
        # Some functions are also called through a table.
        for table in (ForkingPickler._extra_reducers, collate.default_collate_fn_map):  # type: ignore[attr-defined]
            table.update({kind: replacement for kind, each in table.items() if each is stock})
