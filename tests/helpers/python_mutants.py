"""The rules of the Python and the bindings, a way to break each, and the test that must fail."""

from mutating import Mutant

SETTLING = "loaders/test_settling.py::test_"
COLLATES = "loaders/test_collates.py::test_"
KEPT = COLLATES + "what_a_collate_keeps_and_the_batch_that_it_sent_never_change_each_other"
PROGRAMS_CODE = "queues/test_programs_code.py::test_"
DUPLICATES = (
    "queues/test_lost_items.py::test_messages_kept_for_a_duplicate_come_back_when_it_is_closed"
)
MUTANTS = {
    "a storage that is made to move out keeps no block": Mutant(
        "_tensors/storages.py",
        "pools.keep_until(reductions.StorageWeakRef(storage).expired, block)",
        "del block",
        "pool/test_holds.py::test_batch_survives_reuse_when_kept_through[numpy after a move]",
    ),
    "share_memory_ moves a pool's storage": Mutant(
        "_tensors/storages.py",
        "        return self\n    if runtime.moves_storages() and",
        "        pass\n    if False and",
        "pool/test_holds.py::test_share_memory_leaves_a_batch_where_it_is",
    ),
    "an array in the pool is shared with a fork": Mutant(
        "_codec/buffers.py",
        " and block.make_private():",
        ":",
        "loaders/test_arrays.py::test_later_workers_write_does_not_reach_the_trainers_array[1001]",
    ),
    "the reading end of a pipe does not hold its channel": Mutant(
        "_multiprocessing/pipes.py",
        "setattr(reader, _READING, block)",
        "pass",
        "pool/test_holds.py::test_unread_message_survives_its_sender_and_reuse",
    ),
    "a message on a pipe belongs to its sender": Mutant(
        "_codec/destinations.py",
        "return self.owner if self.has_reader() else None",
        "return None",
        "pool/test_holds.py::test_unread_message_survives_its_sender_and_reuse",
    ),
    "a loader's batches belong to their worker": Mutant(
        "_codec/batches.py",
        "return self._owner",
        "return None",
        "pool/test_holds.py::test_unread_batch_survives_its_worker_and_reuse",
    ),
    "a reducer's iterator is not watched": Mutant(
        "_codec/batches.py",
        "yield item\n            packer.before_user_code()",
        "yield item",
        SETTLING + "reducers_iterator_that_fills_a_scratch_array_gives_what_pickle_gives"
        "[from_the_dataset]",
    ),
    "a finalizer's put waits for its own thread": Mutant(
        "_multiprocessing/queues.py",
        "if self._wlock._semlock._is_mine():",
        "if False:",
        PROGRAMS_CODE + "signal_handler_may_put_at_any_call_of_a_simple_queues_put",
    ),
    "a feeder gives up while unread items hold memory": Mutant(
        "_multiprocessing/feeder.py",
        "if self._has_memory_in_the_pipe():",
        "if False:",
        PROGRAMS_CODE + "feeder_waits_for_the_room_that_unread_items_hold_and_pickles_each_once",
    ),
    "a new shared storage keeps old bytes": Mutant(
        "_tensors/storages.py",
        "ctypes.memset(storage.data_ptr(), 0, storage.nbytes())",
        "pass",
        COLLATES + "new_shared_storage_is_zero_as_on_stock[worker]",
    ),
    "a shortage on the feeder loses the item silently": Mutant(
        "_multiprocessing/feeder.py",
        "if self._has_own_hook or not",
        "if True or not",
        PROGRAMS_CODE + "shortage_on_the_feeder_is_raised_by_get_in_the_items_place",
    ),
    "the feeder runs ahead of its reader without limit": Mutant(
        "_multiprocessing/feeder.py",
        "return self._bytes_ahead >= _MOST_AHEAD and _core.has_peer(fd)",
        "return False",
        "queues/test_backlogs.py::test_feeders_limit_holds_while_its_process_exits",
    ),
    "a closed end's messages are freed while a duplicate is open": Mutant(
        "_multiprocessing/duplicates.py",
        "if inode not in inodes and fd not in readable:",
        "if True:",
        DUPLICATES,
    ),
    "a duplicate of a closed end is overlooked": Mutant(
        "_multiprocessing/duplicates.py", "if probe.poll(0):", "if False:", DUPLICATES
    ),
    "a loan is sent though something refers to it": Mutant(
        "codec/packer.cpp", "if (source.loan->redeem()) {", "if (true) {", KEPT + "[view]"
    ),
    "one loan serves a tensor and an array": Mutant(
        "codec/packer.cpp",
        " || !lent_.insert(address).second) return false;\n  own_bytes_ += size;",
        ") return false;\n  own_bytes_ += size;\n  loan->is_private = false;",
        SETTLING + "array_and_tensor_on_one_loan_arrive_apart",
    ),
    "a storage with another owner is read late": Mutant(
        "codec/packer.cpp",
        "if (!origin->value && !can_change_unseen(origin->storage)) continue;",
        "if (!origin->value) continue;",
        SETTLING + "reducers_that_fill_one_scratch_array_each_arrive_with_their_own_values"
        "[from_numpy-from_the_dataset]",
    ),
    "a moved storage's old bytes are freed at once": Mutant(
        "codec/packer.cpp",
        "old_bytes_.push_back(move_into(pool_for_moves_.cast<Pool&>(), storage));",
        "move_into(pool_for_moves_.cast<Pool&>(), storage);",
        SETTLING + "array_on_a_storage_that_moves_arrives_whole[8000-reversed-through_a_pipe]",
    ),
    "a finalizer's weak reference is overlooked": Mutant(
        "codec/pickler.cpp",
        "&& is_watched(object))",
        "&& is_watched(object) && false)",
        SETTLING + "collates_array_that_a_finalizer_rewrites_arrives_as_it_was[weakref-view]",
    ),
    "a loan that is shared on purpose stays a loan": Mutant(
        "interpreter/storages.cpp",
        "collate_blocks::take_back(object->block->bytes().data());",
        "",
        COLLATES + "default_collates_output_that_is_shared_on_purpose_stays_shared",
    ),
}
