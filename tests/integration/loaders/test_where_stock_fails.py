import re
import time

import pytest
import torch
from torch.utils.data import TensorDataset

import shmpool
from carriers import CAN_MOVE
from support import (
    HELPERS,
    MIB,
    ROOT,
    Numbered,
    after,
    call,
    check,
    check_epoch,
    items,
    loader,
    pattern,
    python,
    small_shm,
    stack,
)

PLAIN = HELPERS / "programs/plain.py"
HALF_A_BATCH = 32 * 3 * 224 * 224 * 4
EXAMPLE = (ROOT / "examples/train_photos.py", "--epochs", 2)
ON = {"SHMPOOL": "1"}


@pytest.mark.parametrize(
    ("collate", "method"),
    [
        ("default", "fork"),
        pytest.param("custom", "fork", marks=pytest.mark.long),
        ("default", "spawn"),
        ("custom", "forkserver"),
    ],
)
def test_38_mb_batches_pass_a_64_mb_dev_shm(method, collate):
    out, _ = python(PLAIN, method, HALF_A_BATCH, collate, env=ON, within=small_shm())
    assert out == "shmpool True\n"


@pytest.mark.parametrize(
    ("collate", "size", "request_"),
    [
        ("default", "8m", "allocate 36.8 MiB"),
        pytest.param("custom", "8m", "allocate 36.8 MiB", marks=pytest.mark.long),
        ("default", "64m", "reserve 64 MiB"),
    ],
)
def test_pool_placed_in_a_small_dev_shm_says_so(collate, size, request_):
    env = ON | {"SHMPOOL_DIR": "/dev/shm", "SHMPOOL_SIZE": size}
    _, err = python(PLAIN, "fork", HALF_A_BATCH, collate, env=env, within=small_shm(), status=1)
    assert re.search(
        f"OutOfSharedMemoryError: .*{request_}.*/dev/shm is too small.*--shm-size", err
    )


def test_example_trains_in_a_small_dev_shm_with_stocks_losses():
    def losses(**options):
        out, _ = python(*EXAMPLE, **options)
        return re.findall(r"loss (\S+)", out)

    first, last = pooled = losses(env=ON, within=small_shm())
    assert float(last) < float(first) and pooled == losses()


def test_example_runs_short_of_a_small_dev_shm_on_stock(tmp_path):
    """Stock hangs if its feeder thread is the one that runs short, so its end is not awaited."""
    first_news = """grep -aEm1 'loss [0-9]|No space left|shared memory' <(exec "$@" 2>&1)"""
    within = [*small_shm(), "bash", "-c", first_news, "-"]
    out, _ = python(*EXAMPLE, env={"TMPDIR": str(tmp_path)}, within=within)
    assert "No space left" in out or "shared memory" in out


def spawn_with_a_large_dataset():
    rows = torch.stack([pattern(index, 4 * MIB) for index in range(48)])
    check_epoch(loader(TensorDataset(rows, torch.arange(48)), multiprocessing_context="spawn"), 48)


def test_200_mb_tensor_dataset_under_spawn_needs_no_dev_shm():
    _, err = call(spawn_with_a_large_dataset, env=ON, within=small_shm(), status=1 - CAN_MOVE)
    assert err == "" if CAN_MOVE else "OutOfSharedMemoryError" in err and "torch 2.12" in err


def share_by_name():
    torch.multiprocessing.set_sharing_strategy("file_system")
    tensor = pattern(1, 100 * MIB)
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="/dev/shm has"):
        tensor.share_memory_()
    print(torch.equal(tensor, pattern(1, 100 * MIB)))


def test_file_system_strategy_gets_an_error_and_not_a_bus_error():
    assert call(share_by_name, env=ON, within=small_shm())[0] == "True\n"


def keep_many_tensors():
    labels = [label for _, label in loader(Numbered(10_000, 4), 1)]
    assert torch.equal(torch.cat(labels), torch.arange(10_000))

    def many(index):
        if index == 0:
            time.sleep(1)
        return [pattern(index + n, 64) for n in range(200)]

    for index, batch in enumerate(items(many, 16, num_workers=4)):
        assert all(torch.equal(row, pattern(index + n, 64)) for n, row in enumerate(batch))
    print("intact")


def test_kept_labels_and_wide_batches_need_no_descriptors():
    assert call(keep_many_tensors, env=ON, within=after("ulimit -n 256"))[0] == "intact\n"


def send_a_batch_and_a_shared_tensor(method):
    check_epoch(loader(Numbered(4), multiprocessing_context=method), 4)
    shared = pattern(3).share_memory_()
    print(torch.equal(next(iter(items(lambda _: shared))), pattern(3)))


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_tmpdir_with_a_long_path(method, tmp_path):
    (long := tmp_path / ("x" * 120)).mkdir()
    assert call(send_a_batch_and_a_shared_tensor, method, env=ON | {"TMPDIR": str(long)}) == (
        "True\n",
        "",
    )


def leave_early(times):
    """Stock's feeder thread is still sharing these many tensors as the worker exits."""
    options = {"num_workers": 1, "collate_fn": list, "multiprocessing_context": "spawn"}
    for _ in range(times):
        batches = iter(loader(Numbered(1000, MIB), 32, **options))
        [worker] = batches._workers
        assert check(stack(next(batches))) == list(range(32))
        del batches
        assert worker.exitcode == 0


def leave_early_in_ranks(times):
    torch.multiprocessing.spawn(leave_early_as_rank, (times // 2,), nprocs=2)


def leave_early_as_rank(_rank, times):
    leave_early(times)


@pytest.mark.parametrize(
    "leave", [leave_early, pytest.param(leave_early_in_ranks, marks=pytest.mark.long)]
)
@pytest.mark.parametrize(
    "times", [2, pytest.param(200, marks=[pytest.mark.long, pytest.mark.timeout(3000)])]
)
def test_spawned_workers_do_not_abort_when_the_loop_is_left_early(leave, times):
    assert call(leave, times, env=ON, timeout=2900) == ("", "")
