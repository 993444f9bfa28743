import multiprocessing
import os
import sys

import pytest
import torch
from torch.multiprocessing import get_sharing_strategy, set_sharing_strategy

import shmpool
from carriers import methods
from support import (
    HELPERS,
    MIB,
    Numbered,
    call,
    check,
    check_epoch,
    items,
    loader,
    python,
)

PLAIN = HELPERS / "programs/plain.py"

pytestmark = pytest.mark.usefixtures("no_pool_yet")


@pytest.mark.parametrize(
    ("method", "value"),
    [("fork", "1"), pytest.param("spawn", " True ", marks=pytest.mark.long), ("forkserver", "ON")],
)
def test_variable_alone_is_enough_and_prints_nothing(method, value):
    assert python(PLAIN, method, env={"SHMPOOL": value}) == ("shmpool True\n", "")


@pytest.mark.parametrize(
    "env", [{}, pytest.param({"SHMPOOL": ""}, marks=pytest.mark.long), {"SHMPOOL": " Off"}]
)
def test_without_opting_in_the_package_is_not_even_imported(env):
    code = "import sys, torch.multiprocessing as mp"
    code += "; print('shmpool' in sys.modules, mp.get_all_sharing_strategies())"
    out, _ = python("-c", code, env=env)
    assert out.startswith("False") and "shmpool" not in out


@pytest.mark.parametrize(
    ("imports", "value", "strategy"),
    [
        ("shmpool, torch", "1", "shmpool"),
        ("torch, shmpool", "0", "file_descriptor"),
        pytest.param("torch, shmpool", "1", "shmpool", marks=pytest.mark.long),
        pytest.param("shmpool, torch", "0", "file_descriptor", marks=pytest.mark.long),
    ],
)
def test_importing_reserves_nothing(imports, value, strategy):
    code = f"import {imports}; print(torch.multiprocessing.get_sharing_strategy(), shmpool.stats())"
    assert python("-c", code, env={"SHMPOOL": value})[0] == f"{strategy} {shmpool.Stats()}\n"


@pytest.mark.parametrize(
    ("name", "value"),
    [("SHMPOOL", "maybe"), pytest.param("SHMPOOL_SIZE", "huge", marks=pytest.mark.long)],
)
def test_bad_variable_fails_the_first_loader_and_not_the_import(name, value):
    _, err = python(PLAIN, "fork", env={"SHMPOOL": "1", name: value}, status=1)
    assert "check_epoch" in err and f"ValueError: shmpool: {name}='{value}'" in err
    assert "Exception ignored" not in err


def test_spawned_worker_reserves_no_pool_while_it_reruns_the_script():
    out, _ = python(HELPERS / "programs/top_level.py")
    assert out.split() == [str(8 * MIB), "0", str(8 * MIB)]


def report_from_child(results):
    before = shmpool.stats().reserved_bytes
    check_epoch(loader(Numbered(4), multiprocessing_context="fork"), 4)
    results.put((get_sharing_strategy(), before, shmpool.stats().reserved_bytes))


def ask_child(method):
    context = multiprocessing.get_context(method)
    results = context.SimpleQueue()
    child = context.Process(target=report_from_child, args=(results,))
    child.start()
    child.join()
    assert child.exitcode == 0
    return results.get()


@pytest.mark.parametrize("method", methods("forkserver"))
def test_children_get_the_strategy_and_the_settings_of_the_moment(method):
    assert ask_child(method)[0] == "file_descriptor"
    shmpool.enable(size="3MiB")
    assert ask_child(method) == ("shmpool", 3 * MIB if method == "fork" else 0, 3 * MIB)


def disable_then_ask():
    shmpool.disable()
    assert ask_child("spawn") == ("file_descriptor", 0, 0)
    check_epoch(loader(Numbered(4)), 4)
    assert shmpool.stats() == shmpool.Stats()


def test_disable_wins_over_the_variable_in_children_too():
    call(disable_then_ask, env={"SHMPOOL": "1"})


def select_file_system():
    set_sharing_strategy("file_system")
    check_epoch(loader(Numbered(4)), 4)
    assert get_sharing_strategy() == "file_system" and shmpool.stats().allocations >= 4
    with pytest.raises(RuntimeError, match="file descriptor"):
        torch.ones(1).share_memory_().untyped_storage()._get_shared_fd()
    assert ask_child("spawn") == ("file_system", 0, 8 * MIB)


def test_with_the_variable_file_system_governs_all_but_batches():
    call(select_file_system, env={"SHMPOOL": "1"})


def test_without_the_variable_another_strategy_turns_the_pool_off():
    shmpool.enable()
    set_sharing_strategy("file_descriptor")
    check_epoch(loader(Numbered(4)), 4)
    assert shmpool.stats().allocations == 0
    set_sharing_strategy("shmpool")
    assert shmpool.stats().reserved_bytes == 8 * MIB


def test_worker_that_selects_another_strategy_leaves_the_pool_alone():
    shmpool.enable(size="8MiB")
    select = lambda _: set_sharing_strategy("file_system")  # noqa: E731
    check_epoch(loader(Numbered(4), worker_init_fn=select, multiprocessing_context="fork"), 4)
    assert shmpool.stats().reserved_bytes == 8 * MIB


def test_disable_restores_the_strategy_and_running_workers_go_on():
    set_sharing_strategy("file_system")
    shmpool.enable()
    batches = iter(loader(Numbered(40)))
    first = next(batches)
    shmpool.disable()
    assert get_sharing_strategy() == "file_system"
    set_sharing_strategy("file_descriptor")
    check_epoch([first, *batches], 40)


def test_second_enable_resizes_the_live_pool_and_a_failed_one_does_not():
    shmpool.enable(size="4MiB")
    batch = next(iter(loader(Numbered(2))))
    for size in (10, 3):
        shmpool.enable(size=size * MIB, max_size="16MiB")
        before = shmpool.stats()
        assert (before.reserved_bytes, before.live_blocks) == (size * MIB, 2)
    with pytest.raises(shmpool.OutOfSharedMemoryError):
        shmpool.enable(size="1000TiB")
    with pytest.raises(ValueError, match="max_size"):
        shmpool.enable(size="8MiB", max_size="?")
    assert shmpool.stats() == before and check(batch) == [0, 1]
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="max_size=16 MiB"):
        list(loader(Numbered(2, 9 * MIB)))


def test_another_directory_starts_a_new_pool_and_leaves_no_file(tmp_path):
    shmpool.enable()
    old = loader(Numbered(8), persistent_workers=True)
    kept = list(old)
    shmpool.enable(size="2MiB", directory=tmp_path)
    check_epoch(loader(Numbered(8)), 8)
    check_epoch(old, 8)
    check_epoch(kept, 8)
    assert shmpool.stats().reserved_bytes == 2 * MIB and not list(tmp_path.iterdir())


def test_trim_returns_to_size():
    shmpool.enable(size="4MiB")
    kept = list(loader(Numbered(16, MIB)))
    assert shmpool.stats().peak_used_bytes >= 16 * MIB
    last = kept.pop()
    del kept
    shmpool.trim()
    assert shmpool.stats().reserved_bytes <= 6 * MIB and check(last) == [14, 15]
    del last
    shmpool.trim()
    assert shmpool.stats().reserved_bytes == 4 * MIB


def filled(_):
    tensor = shmpool.empty((3, 5), dtype=torch.int16).fill_(7)
    return tensor, tensor.is_shared(), shmpool.empty(0, 2), shmpool.empty(())


def test_empty_is_in_the_pool_only_in_a_worker_and_is_sent_uncopied():
    assert next(iter(items(filled)))[1] is False
    shmpool.enable()
    assert filled(0)[1] is False
    tensor, shared, nothing, scalar = next(iter(items(filled)))
    assert shared and torch.equal(tensor, torch.full((3, 5), 7, dtype=torch.int16))
    assert (nothing.shape, scalar.shape, shmpool.stats().allocations) == ((0, 2), (), 2)


def use_torch_that_lacks_a_piece():
    """In this interpreter shmpool is loaded already, so load it again on the damaged torch."""
    del torch._utils._rebuild_tensor_v3
    for name in [name for name in sys.modules if "shmpool" in name and "_core" not in name]:
        del sys.modules[name]
    start = multiprocessing.Process.start
    os.environ["SHMPOOL"] = "1"
    import shmpool

    with pytest.raises(RuntimeError, match=r"needs torch\._utils\._rebuild_tensor_v3"):
        shmpool.enable()
    assert multiprocessing.Process.start is start and get_sharing_strategy() == "file_descriptor"
    check_epoch(loader(Numbered(4)), 4)
    assert shmpool.stats() == shmpool.Stats()


def test_torch_that_does_not_fit_is_left_as_stock_with_one_warning():
    _, err = call(use_torch_that_lacks_a_piece)
    assert err.count("SHMPOOL is set but has no effect") == 1
