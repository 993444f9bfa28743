"""The rules of the Python and of the bindings: each is broken in a copy, and a test must notice."""

import pytest

from mutating import Extension, Mutant, run_tests
from support import run

pytestmark = pytest.mark.timeout(1200)

RUNTIMES = ("libasan", "libstdc++")  # the second, so that ASan finds how C++ throws


SETTLING = "loaders/test_settling.py::test_"
COLLATES = "loaders/test_collates.py::test_"
KEPT = COLLATES + "what_a_collate_keeps_and_the_batch_that_it_sent_never_change_each_other"
MUTANTS = {
    "a storage that is made to move out keeps no block": Mutant(
        "_tensors/storages.py",
        "runtime.hold_until(reductions.StorageWeakRef(self).expired, block)",
        "del block",
        "pool/test_holds.py::test_batch_survives_reuse_when_kept_through[numpy after a move]",
    ),
    "share_memory_ moves a pool's storage": Mutant(
        "_tensors/storages.py",
        "            return self\n        if MOVES_IN_PLACE and",
        "            pass\n        if False and",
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
        "return Ends(block, Channel(",
        "return Ends(None, Channel(",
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


def test_controls_pass_with_no_rule_broken(copy, extension):
    tests = sorted({mutant.test for mutant in MUTANTS.values()})
    extension.install_in(copy)
    assert f"{len(tests)} passed" in run_tests(copy, *tests, status=0)


@pytest.mark.parametrize("name", MUTANTS)
def test_broken_rule_is_caught(copy, name, request):
    mutant = MUTANTS[name]
    extension = request.getfixturevalue("extension") if mutant.file.endswith(".cpp") else None
    source = (extension.tree / "csrc" if extension else copy / "shmpool") / mutant.file
    text = source.read_text()
    assert text.count(mutant.rule) == 1
    source.write_text(text.replace(mutant.rule, mutant.broken))
    if extension:
        try:
            extension.install_in(copy)
        finally:
            source.write_text(text)
    assert "1 failed" in run_tests(copy, mutant.test, status=1)


def test_bindings_pass_under_asan_and_ubsan(copy, tmp_path):
    flags = "-fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all"
    Extension(tmp_path / "sanitized", flags).install_in(copy)
    runtimes = [run("c++", f"-print-file-name={name}.so")[0].strip() for name in RUNTIMES]
    env = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    files = [
        f"loaders/test_{name}.py" for name in ("settling", "collates", "strided_views", "arrays")
    ]
    assert " passed" in run_tests(copy, *files, status=0, env=env)
