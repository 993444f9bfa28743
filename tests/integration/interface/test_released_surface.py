"""What the first release promised, where no other test pins it."""

import base64
import dataclasses
import importlib.metadata
import inspect
import json
import multiprocessing
import os
import pickle
from collections.abc import Mapping, MutableMapping
from pathlib import Path

import pytest
import torch
from torch.multiprocessing import get_all_sharing_strategies, get_sharing_strategy

import shmpool
from forked import fork, succeeded
from support import MIB, Numbered, call, check, check_epoch, items, loader, pattern, python

pytestmark = pytest.mark.usefixtures("no_pool_yet")

RELEASED = {"OutOfSharedMemoryError", "Stats", "disable", "empty", "enable", "stats", "trim"}
FIELDS = ["reserved_bytes", "used_bytes", "peak_used_bytes", "live_blocks", "allocations"]


def figures():
    return dataclasses.astuple(shmpool.stats())[:5]


def test_public_names_are_the_documented_ones():
    assert set(shmpool.__all__) == RELEASED | {
        "SharedList",
        "SharedDict",
        "EpochReport",
        "epoch_report",
        "share",
        "once_per_node",
    }
    assert all(getattr(shmpool, name).__doc__ for name in shmpool.__all__)


def test_version_is_that_of_the_distribution():
    assert shmpool.__version__ == importlib.metadata.version("torch-shmpool")


def test_shared_dict_is_a_read_only_mapping_that_can_be_saved():
    shared = shmpool.SharedDict({"b": [1], 2: None, ("a", 0): "x"})
    assert isinstance(shared, Mapping) and not isinstance(shared, MutableMapping)
    for each in (shared, pickle.loads(pickle.dumps(shared))):
        assert type(each) is shmpool.SharedDict
        assert list(each.items()) == [("b", [1]), (2, None), (("a", 0), "x")]
    assert shmpool.SharedDict.once_per_node(lambda: [(1, 2)]) == {1: 2}


def test_functions_keep_their_signatures():
    def signature(function):
        parameters = inspect.signature(function).parameters.values()
        return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))

    assert signature(shmpool.enable) == "(size=None, max_size=None, directory=None)"
    assert signature(shmpool.empty) == "(*size, **options)"
    assert signature(shmpool.share) == "(dataset, skip=())"
    assert signature(shmpool.once_per_node) == "(build, skip=())"
    assert set(map(signature, (shmpool.disable, shmpool.stats, shmpool.trim))) == {"()"}


def test_stats_keeps_its_first_five_fields_and_is_an_immutable_value():
    assert [field.name for field in dataclasses.fields(shmpool.Stats)][:5] == FIELDS
    stats = shmpool.Stats(1, 2, 3, 4, 5)
    assert [getattr(stats, name) for name in FIELDS] == [1, 2, 3, 4, 5]
    assert pickle.loads(pickle.dumps(stats)) == stats
    with pytest.raises(AttributeError):
        stats.used_bytes = 0


def make_calls_before_there_is_a_pool():
    assert (shmpool.trim(), shmpool.disable()) == (None, None)
    assert not any(dataclasses.astuple(shmpool.stats()))
    assert get_sharing_strategy() == "file_descriptor" and "shmpool" in get_all_sharing_strategies()


def test_calls_before_there_is_a_pool_do_nothing():
    call(make_calls_before_there_is_a_pool)  # the test runner may have a sharing pool by now


def test_error_is_a_runtime_error_that_can_be_built_from_text_and_pickled():
    with pytest.raises(shmpool.OutOfSharedMemoryError) as caught:
        shmpool.enable(size="1000TiB")
    assert get_sharing_strategy() == "file_descriptor" and not any(figures())
    for error in (caught.value, shmpool.OutOfSharedMemoryError("some words")):
        copy = pickle.loads(pickle.dumps(error))
        assert isinstance(copy, RuntimeError) and (type(copy), str(copy)) == (
            type(error),
            str(error),
        )
    assert caught.type.__module__ == "shmpool"


def test_variables_set_the_sizes_and_the_directory_and_arguments_win(monkeypatch, tmp_path):
    monkeypatch.setenv("SHMPOOL_SIZE", "3m")
    monkeypatch.setenv("SHMPOOL_MAX_SIZE", "5 MB")
    monkeypatch.setenv("SHMPOOL_DIR", str(tmp_path))
    shmpool.enable()
    assert shmpool.stats().reserved_bytes == 3 * MIB
    assert f"{tmp_path}/" in Path("/proc/self/maps").read_text() and not os.listdir(tmp_path)
    large = items(lambda _: pattern(0, 6 * MIB))
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="max_size=5 MiB"):
        list(large)
    shmpool.enable(2 * MIB, "16Mi")
    assert shmpool.stats().reserved_bytes == 2 * MIB
    assert torch.equal(next(iter(large)), pattern(0, 6 * MIB))


def test_default_size_is_8_mib_or_max_size_if_that_is_less():
    for max_size, reserved in [(None, 8 * MIB), ("4MiB", 4 * MIB), ("1GiB", 8 * MIB)]:
        shmpool.enable(max_size=max_size)
        assert shmpool.stats().reserved_bytes == reserved


@pytest.mark.parametrize(
    "name", ["SHMPOOL_LOG", "SHMPOOL_MEMORY_CHECK", "SHMPOOL_DIAGNOSE", "SHMPOOL_WORKER_CACHE"]
)
def test_malformed_variable_is_named_by_enable(name, monkeypatch):
    monkeypatch.setenv(name, "plenty")
    with pytest.raises(ValueError, match=f"{name}='plenty'"):
        shmpool.enable()
    assert get_sharing_strategy() == "file_descriptor" and not any(figures())
    for value in ("0", ""):
        monkeypatch.setenv(name, value)
        shmpool.enable(size=0)


def test_figures_count_payload_bytes():
    shmpool.enable(size="8MiB")
    kept = list(items(lambda index: pattern(index, MIB), 3))
    reserved, used, peak, blocks, allocations = figures()
    assert (reserved, used, blocks, allocations) == (8 * MIB, 3 * MIB, 3, 3) and peak >= used
    del kept
    assert figures() == (8 * MIB, 0, peak, 0, 3)


def test_figures_leave_out_what_only_a_dead_process_held():
    def keep_batches_and_die():
        kept = list(items(pattern, 3))
        assert shmpool.stats().live_blocks == len(kept)
        os._exit(0)

    shmpool.enable(size="4MiB")
    assert succeeded(fork(keep_batches_and_die))
    assert (shmpool.stats().used_bytes, shmpool.stats().allocations) == (0, 3)


def test_disable_gives_free_memory_back_and_leaves_live_tensors():
    shmpool.enable(size="32MiB")
    [batch] = loader(Numbered(2))
    shmpool.disable()
    assert shmpool.stats().reserved_bytes <= 4 * MIB and check(batch) == [0, 1]


def test_sizes_and_figures_cover_loader_batches_alone():
    shmpool.enable(size="2MiB", max_size="2MiB")
    before, queue = figures(), multiprocessing.get_context("fork").Queue()
    shared = pattern(1, 8 * MIB).share_memory_()
    queue.put(pattern(2, 8 * MIB))
    queued = queue.get(timeout=30)
    assert figures() == before
    check_epoch(loader(Numbered(40)), 40)
    assert torch.equal(shared, pattern(1, 8 * MIB)) and torch.equal(queued, pattern(2, 8 * MIB))


def be_a_rank(batch, shared, queue):
    assert check(batch) == [0, 1] and check(queue.get()) == [2, 3]
    assert torch.equal(shared, pattern(1)) and not any(figures())
    check_epoch(loader(Numbered(4), multiprocessing_context="fork"), 4)
    assert (shmpool.stats().reserved_bytes, shmpool.stats().allocations) == (3 * MIB, 4)
    shmpool.enable(size="5MiB", max_size="64MiB")
    assert torch.equal(next(iter(items(lambda _: pattern(0, 16 * MIB)))), pattern(0, 16 * MIB))


def test_spawned_rank_has_its_own_sizes_and_figures_whatever_it_received():
    shmpool.enable(size="3MiB", max_size="8MiB")
    context = multiprocessing.get_context("spawn")
    (first, second), queue = loader(Numbered(4)), context.Queue()
    rank = context.Process(target=be_a_rank, args=(first, pattern(1).share_memory_(), queue))
    rank.start()
    queue.put(second)
    rank.join()
    assert rank.exitcode == 0
    assert (shmpool.stats().reserved_bytes, shmpool.stats().allocations) == (3 * MIB, 4)
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="max_size=8 MiB"):
        list(items(lambda _: pattern(0, 16 * MIB)))


def test_function_imported_by_name_before_the_package_can_select_the_pool():
    code = (
        "from torch.multiprocessing import get_sharing_strategy, set_sharing_strategy;"
        " import shmpool; set_sharing_strategy(new_strategy='shmpool');"
        " print(get_sharing_strategy(), shmpool.stats().reserved_bytes)"
    )
    assert python("-c", code) == (f"shmpool {8 * MIB}\n", "")


def test_doctor_keeps_its_json_keys_in_order():
    env = {
        "SHMPOOL": "yes",
        "SHMPOOL_MAX_SIZE": "1g",
        "SHMPOOL_DIR": "/dev/shm",
        "SHMPOOL_SIZE": "2m",
    }
    report = json.loads(python("-m", "shmpool", "doctor", "--json", env=env)[0])
    keys = (
        "shmpool torch python dev_shm memory descriptor_limit address_space_limit file_size_limit"
        " settings batch variable_takes_effect ok verdict"
    )
    assert list(report)[:13] == keys.split()
    assert list(report["dev_shm"])[:2] == ["size", "used"]
    assert list(report["memory"])[:3] == ["limit", "available", "source"]
    assert list(report["batch"])[:1] == ["bytes"]
    settings = {
        "on": True,
        "size": 2 * MIB,
        "max_size": 1024 * MIB,
        "directory": "/dev/shm",
        "log": False,
    }
    assert list(report["settings"].items())[:5] == list(settings.items())
    assert report["ok"] is True and report["torch"] == torch.__version__


def test_stats_that_the_first_release_pickled_still_load():
    pickled = (
        b"cshmpool._pool\nStats\n)\x81(dVreserved_bytes\nI5\nsVused_bytes\nI4\nsVpeak_used_bytes\n"
        b"I3\nsVlive_blocks\nI2\nsVallocations\nI1\nsb."
    )
    loaded = pickle.loads(pickled)
    assert loaded == shmpool.Stats(5, 4, 3, 2, 1) and loaded.shared_used_bytes == 0


# Written by the first release, with pickle's protocol 4. It must never be written anew.
SAVED_LIST = (
    "gASVWwEAAAAAAACMHXNobXBvb2wuX3NoYXJlZF9saXN0LnNlcXVlbmNllIwNX2Zyb21fcmVjb3Jkc5STlIwHc2htcG9v"
    "bJSMClNoYXJlZExpc3SUk5RdlChDFoAFlQsAAAAAAAAAfZSMAmlklEsBcy6UQxKABZUHAAAAAAAAAIwDdHdvlC6UQwSA"
    "BU4ulENigAWVVwAAAAAAAACMGnNobXBvb2wuX3NoYXJlZF9saXN0Lml0ZW1zlIwLbG9hZF90ZW5zb3KUk5QoQwYCAAMA"
    "BACUjAV0b3JjaJSMBWludDE2lJOUSwOFlEsBhZSJdJRSlC6UQ2eABZVcAAAAAAAAAIwac2htcG9vbC5fc2hhcmVkX2xp"
    "c3QuaXRlbXOUjAtsb2FkX3RlbnNvcpSTlChDBIA/gD+UjAV0b3JjaJSMCGJmbG9hdDE2lJOUSwFLAoaUSwJLAYaUiXSU"
    "UpQulGWGlFKUfZRiLg=="
)


def test_shared_list_that_the_first_release_pickled_still_loads():
    loaded = pickle.loads(base64.b64decode(SAVED_LIST))
    *values, view, matrix = loaded
    assert type(loaded) is shmpool.SharedList and values == [{"id": 1}, "two", None]
    assert (view.dtype, view.tolist()) == (torch.int16, [2, 3, 4])
    assert (matrix.dtype, matrix.tolist()) == (torch.bfloat16, [[1, 1]])
