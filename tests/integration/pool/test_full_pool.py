"""A pool with room for three batches slows a loader, and raises only if waiting cannot help."""

import gc
import random
import time

import pytest
import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

import shmpool
from forked import Warnings
from full_pools import HELD_BACK, indices, make_room_for, patient, slowly, stack_arrays
from machines import GIB
from real_limits import LIMITER, limited
from support import MIB, Made, Numbered, check, check_epoch, items, pattern, stack

LONG = pytest.mark.long

pytestmark = [
    pytest.mark.usefixtures("no_pool_yet"),
    pytest.mark.filterwarnings("ignore:This DataLoader"),
    pytest.mark.timeout(60),
]


def stack_into_empty(samples):
    rows, labels = zip(*samples, strict=True)
    batch = shmpool.empty(len(rows), len(rows[0]), dtype=torch.int32)
    return torch.stack(rows, out=batch), torch.tensor(labels)


COLLATES = [default_collate, stack, stack_arrays, stack_into_empty]


@pytest.mark.parametrize("collate", COLLATES)
@pytest.mark.parametrize(
    ("workers", "prefetch"),
    [
        (3, 4),
        *(pytest.param(*each, marks=LONG) for each in [(1, 1), (1, 8), (3, 1), (8, 8), (16, 2)]),
    ],
)
def test_every_batch_comes_in_order(workers, prefetch, collate):
    make_room_for(3)
    options = {"num_workers": workers, "prefetch_factor": prefetch, "collate_fn": collate}
    assert indices(slowly(patient(Numbered(32, MIB), **options))) == list(range(32))
    assert shmpool.stats().reserved_bytes < 7 * MIB


@LONG
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_every_batch_comes_in_order_from_new_interpreters(method):
    make_room_for(3)
    batches = patient(Numbered(32, MIB), num_workers=1, multiprocessing_context=method)
    check_epoch(slowly(batches), 32)


def test_batches_of_many_tensors_do_not_deadlock_half_built():
    make_room_for(3)
    parts = Made(lambda index: [pattern(index + part, MIB // 8) for part in range(8)], 32)
    for number, batch in enumerate(slowly(patient(parts, num_workers=6))):
        for part, rows in enumerate(batch):
            assert check((rows, rows[:, 0])) == [2 * number + part, 2 * number + 1 + part]
    assert number == 15


def sizes_that(vary, count=40, largest=4 * MIB):
    chance = random.Random(vary)
    sizes = [4 * int(largest / 4 * chance.uniform(0.05, 1)) for _ in range(count)]
    return {
        "rise": sorted(sizes),
        "fall": sorted(sizes, reverse=True),
        "jump": [largest if index % 9 > 6 else largest // 16 for index in range(count)],
    }.get(vary, sizes)


@pytest.mark.parametrize(
    "vary", ["rise", "jump", "vary", *(pytest.param(v, marks=LONG) for v in ["fall", *range(20)])]
)
def test_batches_of_varying_size_come_in_order(vary):
    sizes = sizes_that(vary)
    make_room_for(3, max(sizes))
    dataset = Made(lambda index: (pattern(index, sizes[index]), index), len(sizes))
    check_epoch(slowly(patient(dataset, 1, num_workers=4)), len(sizes))


@pytest.mark.parametrize("collate", [default_collate, pytest.param(stack, marks=LONG)])
@pytest.mark.parametrize("later_size", [MIB, MIB // 8])
def test_later_batches_leave_room_for_a_slow_workers(later_size, collate):
    def sample(index):
        slow = get_worker_info().id == 0
        time.sleep(0.2 if slow and index in (0, 24) else 0)
        return pattern(index, MIB if slow else later_size), index

    make_room_for(3)
    batches = patient(Made(sample, 72), num_workers=4, prefetch_factor=8, collate_fn=collate)
    check_epoch(batches, 72)


def test_one_very_slow_batch_is_waited_for():
    make_room_for(3)
    slow = Numbered(24, MIB, lambda index: time.sleep(2 if index == 4 else 0))
    check_epoch(patient(slow), 24)


@LONG
def test_long_training_step_is_waited_for():
    make_room_for(3)
    batches = iter(patient(Numbered(24, MIB)))
    first = check(next(batches))
    time.sleep(35)
    assert first + indices(batches) == list(range(24))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="in_order is new in torch 2.6")
def test_every_batch_comes_once_with_in_order_off():
    make_room_for(3)
    slow = Numbered(48, MIB, lambda index: time.sleep(0.2 if index == 0 else 0))
    got = indices(slowly(patient(slow, num_workers=3, in_order=False)))
    assert sorted(got) == list(range(48))


def test_two_loaders_in_step_share_room_for_six_batches():
    make_room_for(6)
    one, other = patient(Numbered(32, MIB)), patient(Numbered(32, MIB), collate_fn=stack)
    for number, (left, right) in enumerate(slowly(zip(one, other, strict=True))):
        assert check(left) == check(right) == [2 * number, 2 * number + 1]
    assert number == 15


def test_paused_loaders_prefetching_leaves_room_for_a_second_loader():
    make_room_for(6)
    seen = []
    for batch in slowly(patient(Numbered(40, MIB), prefetch_factor=8)):
        seen += check(batch)
        if len(seen) in (2, 20):
            check_epoch(patient(Numbered(16, MIB)), 16)
    assert seen == list(range(40))


class Uneven(IterableDataset):
    """Worker N gives 4 + 6N items, so the workers end at different times."""

    def __iter__(self):
        worker = get_worker_info().id
        for index in range(100 * worker, 100 * worker + 4 + 6 * worker):
            yield pattern(index, MIB), index


def test_iterable_dataset_keeps_stocks_order():
    expected = indices(patient(Uneven(), num_workers=3))
    make_room_for(3)
    batches = patient(Uneven(), num_workers=3, persistent_workers=True)
    assert indices(slowly(batches)) == indices(batches) == expected and len(expected) == 30


def break_early_and_finish(batches, length):
    for stop in (0, 3, 1):
        for number, batch in enumerate(slowly(batches)):
            assert check(batch) == [2 * number, 2 * number + 1]
            if number == stop:
                break
    del batch
    check_epoch(slowly(batches), length)


@pytest.mark.parametrize("persistent", [True, False])
def test_epoch_left_early_holds_no_later_epoch_up(persistent):
    make_room_for(3)
    break_early_and_finish(patient(Numbered(32, MIB), persistent_workers=persistent), 32)


def test_workers_that_wait_for_room_exit_cleanly_when_the_loop_is_left():
    make_room_for(3)
    batches = iter(patient(Numbered(100, MIB)))
    assert check(next(slowly(batches))) == [0, 1]
    workers = batches._workers
    del batches
    assert [worker.exitcode for worker in workers] == [0, 0] and shmpool.stats().used_bytes == 0


@pytest.mark.usefixtures("pinning")
def test_pinned_loader_gives_every_batch_in_order():
    make_room_for(3)
    slow = Numbered(32, MIB, lambda index: time.sleep(0.1 if index == 0 else 0))
    options = {"num_workers": 6, "pin_memory": True, "persistent_workers": True}
    batches = patient(slow, **options)
    break_early_and_finish(batches, 32)
    check_epoch(list(batches), 32)  # Pinned copies are not in the pool, so all may be kept.


def test_dataset_error_takes_its_place_among_waiting_batches():
    make_room_for(3)
    batches, seen = iter(patient(Numbered(32, MIB, lambda index: 1 / (index - 8)))), []
    with pytest.raises(ZeroDivisionError):
        for batch in slowly(batches):
            seen += check(batch)
    del batch
    assert seen + indices(batches) == [*range(8), *range(10, 32)]


def test_holding_back_is_warned_of_once_and_only_when_it_happens():
    with Warnings() as warnings:
        make_room_for(30)
        check_epoch(slowly(patient(Numbered(32, MIB))), 32)
        assert warnings.messages == []
        make_room_for(3)
        for _ in range(2):
            check_epoch(slowly(patient(Numbered(32, MIB))), 32)
    [warning] = warnings.containing(HELD_BACK)
    assert "max_size" in warning


def test_memory_limit_holds_prefetching_back_too(machine):
    machine.join(2)
    machine.group(GIB, charged=0)
    shmpool.enable(size="26MiB")
    machine.group(GIB, charged=GIB - 16 * MIB)
    with Warnings() as warnings:
        check_epoch(slowly(patient(Numbered(24, 4 * MIB))), 24)
    [warning] = warnings.containing(HELD_BACK)
    assert "memory limit" in warning and shmpool.stats().reserved_bytes < 32 * MIB


def prefetch_more_than_the_limit():
    shmpool.enable()
    batches, seen = patient(Numbered(400, 4 * MIB), 8, prefetch_factor=24), []
    for batch in batches:
        time.sleep(0 if seen else 15)
        seen += check(batch)
    print(seen == list(range(400)))


@pytest.mark.skipif(not LIMITER, reason="SHMPOOL_TEST_LIMITER is not set")
@pytest.mark.timeout(400)
def test_real_limit_holds_prefetching_back_and_nobody_is_killed():
    out, err = limited(prefetch_more_than_the_limit)
    assert out == "True\n" and err.count(HELD_BACK) == 1


@pytest.mark.parametrize("collate", COLLATES[:2] + COLLATES[3:])
def test_loop_that_keeps_its_batches_gets_the_error_and_can_go_on(collate):
    make_room_for(3)
    batches, kept = iter(patient(Numbered(40, MIB), num_workers=1, collate_fn=collate)), []
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="Keep clones"):
        kept.extend(batches)
    assert indices(kept) == list(range(6))
    kept.clear()
    assert indices(batches) == list(range(8, 40))


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 4},
        pytest.param({"persistent_workers": True}, marks=LONG),
        pytest.param(
            {"in_order": False},
            marks=pytest.mark.skipif(torch.__version__ < "2.6", reason="new in torch 2.6"),
        ),
    ],
    ids=str,
)
def test_loop_that_keeps_its_batches_never_hangs(options):
    make_room_for(3)
    kept = []
    with pytest.raises(shmpool.OutOfSharedMemoryError, match="max_size"):
        kept.extend(patient(Numbered(100, MIB), **options))
    assert len(set(indices(kept))) == 2 * len(kept) >= 6


@pytest.mark.parametrize("pin", [False, True])
def test_batch_that_can_never_fit_fails_alone_among_waiting_ones(pin, request):
    def make(index):
        return [pattern(index, 2 * MIB) for _ in range(4 if index == 5 else 1)]

    if pin:
        request.getfixturevalue("pinning")
    make_room_for(3)
    batches = iter(items(make, 16, num_workers=3, prefetch_factor=4, timeout=0, pin_memory=pin))
    for index in slowly(range(16)):
        if index == 5:
            with pytest.raises(shmpool.OutOfSharedMemoryError, match="batch_size"):
                next(batches)
        else:
            assert torch.equal(next(batches)[0], pattern(index, 2 * MIB))


class Graph:
    """A batch in a reference cycle, which only the garbage collector frees."""

    def __init__(self, samples):
        self.batch, self.owner = stack(samples), self


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_automatic_collection")
def test_batches_in_reference_cycles_are_collected_before_a_refusal():
    make_room_for(4)
    check_epoch((graph.batch for graph in patient(Numbered(20, MIB), collate_fn=Graph)), 20)
    assert not gc.isenabled()
