"""numpy arrays arrive by value, whether they are copied out of the pool or stay in it."""

import multiprocessing
import pickle

import numpy as np
import psutil
import pytest
import torch

import shmpool
from sample_arrays import ARRAYS, COPIED, IN_PLACE, numbers
from support import MIB, churn, items

pytestmark = pytest.mark.usefixtures("pool")
FORK = multiprocessing.get_context("fork")


def ragged_array(index):
    return np.arange(40_001 * (1 + index % 5)) + index


def sent(array):
    # The tensor's block ends on the page where the array's begins.
    [(_, received)] = items(lambda _: (shmpool.empty(100), array))
    churn(MIB)
    return received


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("name", ARRAYS)
def test_array_arrives_as_pickle_delivers_it(name):
    for before in map(ARRAYS[name], (COPIED, IN_PLACE)):
        after, expected = sent(before), pickle.loads(pickle.dumps(before))
        assert type(after) is type(expected) and np.array_equal(after, expected)
        assert (after.dtype, after.strides) == (expected.dtype, expected.strides)
        assert after.flags.aligned and after.flags.writeable >= expected.flags.writeable
    del after
    assert shmpool.stats().used_bytes == 0


@pytest.mark.parametrize("rows", [COPIED, IN_PLACE])
def test_later_workers_write_does_not_reach_the_trainers_array(rows):
    array = sent(numbers(rows))
    assert shmpool.stats().peak_used_bytes >= array.nbytes
    assert list(items(lambda _: np.subtract(array, array, out=array).sum())) == [0]
    assert np.array_equal(array, numbers(rows))


@pytest.mark.parametrize("rows", [COPIED, IN_PLACE])
def test_forked_childs_array_outlasts_the_parents_write_and_drop(rows):
    kept, reused = [sent(numbers(rows))], FORK.Event()

    def read_later():
        reused.wait()
        assert np.array_equal(kept[0], numbers(rows))

    child = FORK.Process(target=read_later)
    child.start()
    kept.pop().fill(-1)
    churn(MIB)
    reused.set()
    child.join()
    assert child.exitcode == 0 and shmpool.stats().used_bytes == 0


@pytest.mark.parametrize("keep", [np.transpose, memoryview, torch.from_numpy, torch.from_dlpack])
def test_half_written_array_survives_reuse_and_trim_when_kept_through(keep):
    array, expected = sent(numbers(IN_PLACE)), numbers(IN_PLACE)
    array[::7] = expected[::7] = 5
    kept = keep(array)
    del array
    churn(MIB)
    shmpool.enable(size=0)
    shmpool.trim()
    assert shmpool.stats().live_blocks == 1
    assert np.array_equal(kept, keep(expected))


def test_written_array_is_sent_on_with_its_writes():
    array = sent(numbers(IN_PLACE))
    array += 1
    [(again, tensor)] = items(lambda _: (array, torch.from_numpy(array)))
    assert np.array_equal(again, numbers(IN_PLACE) + 1) and np.array_equal(tensor, again)


def test_collected_arrays_hold_a_bounded_part_of_the_pool_and_no_descriptor():
    shmpool.enable(max_size="24MiB")
    sent(numbers(IN_PLACE))
    descriptors = psutil.Process().num_fds()
    kept = list(items(lambda index: np.full(MIB, index, np.uint8), 100))
    assert [np.unique(array).tolist() for array in kept] == [[index] for index in range(100)]
    assert 0 < shmpool.stats().live_blocks <= 16
    assert psutil.Process().num_fds() < descriptors + 16


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_epochs_that_write_to_arrays_and_fork_get_right_batches_and_no_more_mappings(start):
    def pool_mappings():
        return sum("memfd:shmpool" in each.path for each in psutil.Process().memory_maps(False))

    shmpool.enable(size="32MiB")  # A pool that grew in a later epoch would need another mapping.
    arrays = items(
        ragged_array, 12, num_workers=2, multiprocessing_context=start, persistent_workers=True
    )
    counts = []
    for _ in range(10):
        for index, array in enumerate(arrays):
            assert np.array_equal(array, ragged_array(index))
            if index % 3 == 0:
                in_child = FORK.Process(target=array.fill, args=(-2,))
                in_child.start()
                in_child.join()
                assert in_child.exitcode == 0 and np.array_equal(array, ragged_array(index))
            array.fill(-1)
        del array
        counts.append(pool_mappings())
    assert counts[-1] <= counts[0]
