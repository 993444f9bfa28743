"""The patches that put torch's storages in a pool. The pool cannot be on without them."""

from .._torch import storage, tensors
from .patch import Patch, within

_STORAGE = "torch:UntypedStorage."
_REDUCTIONS = "torch.multiprocessing.reductions:"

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
        storage.new_shared,
        "Makes a new shared storage in a pool.",
        within(_STORAGE, "_cdata _weak_ref _free_weak_ref _new_with_weak_ptr"),
    ),
    Patch(
        _STORAGE + "share_memory_",
        storage.share_memory,
        "Moves a private storage into the sharing pool, and leaves a pool's storage where it is.",
        ("torch:_C.StorageBase.is_shared",),
    ),
    Patch(_STORAGE + "is_shared", storage.is_shared, "Is true of a pool's storage."),
    Patch(
        _STORAGE + "_share_fd_cpu_",
        storage.moving_to_a_file("descriptor"),
        "Checks that `/dev/shm` has room, when torch's own way is used.",
        (_STORAGE + "_get_shared_fd", _REDUCTIONS + "StorageWeakRef.expired"),
    ),
    Patch(
        _STORAGE + "_share_filename_cpu_",
        storage.moving_to_a_file("name"),
        "Does the same for the `file_system` strategy.",
    ),
    Patch(
        _REDUCTIONS + "reduce_tensor",
        tensors.tensor_reducer,
        "Keeps the values of a conjugate view.",
        (
            "multiprocessing.reduction:ForkingPickler._extra_reducers",
            *within(
                "torch:", "_neg_view _C._len_torch_dispatch_stack _tensor._rebuild_from_type_v2"
            ),
            *within("torch._utils:", "_rebuild_tensor_v2 _rebuild_tensor_v3"),
        ),
    ),
    Patch(
        _REDUCTIONS + "reduce_storage",
        tensors.storage_reducer,
        "Sends a storage as a handle, for a pickler other than shmpool's own.",
        (
            _STORAGE + "_shared_incref",
            *within(_REDUCTIONS, "shared_cache rebuild_storage_filename"),
        ),
    ),
    Patch(
        "torch.utils.data._utils.collate:collate_tensor_fn",
        storage.stacking,
        "Gets default collate its loan in fewer steps than through `_new_shared`.",
        ("torch.utils.data._utils.collate:default_collate_fn_map",),
    ),
)
