"""A batch's indices skip the feeder thread only where no program could tell."""

import threading

import numpy as np
import pytest
from torch.utils.data import DataLoader

from support import Made, unchanged

pytestmark = pytest.mark.usefixtures("pool")


class Noting(int):
    def __reduce__(self):
        return str, (threading.current_thread().name,)


def read(tasks, **options):
    options |= {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    return iter(DataLoader(Made(unchanged), batch_sampler=tasks, collate_fn=unchanged, **options))


def test_numbers_and_names_start_no_thread():
    tasks = [[1, 2], ["a", ("b", 3)], list(range(500))]
    batches = read(tasks, persistent_workers=True)
    assert list(batches) == tasks and batches._index_queues[0]._thread is None


def test_pickling_code_of_an_index_runs_on_the_feeder():
    assert list(read([[1], [Noting()], [2]])) == [[1], ["QueueFeederThread"], [2]]


@pytest.mark.parametrize("odd", [[np.int64(7)], list(range(100_000)), [8]], ids=len)
def test_tasks_keep_their_order_and_never_wait_for_the_pipe(odd):
    """The worker cannot read them all at once, since its batches fill their socket."""
    tasks = [[number] * 1000 for number in range(600)]
    tasks[5] = odd
    assert list(read(tasks, prefetch_factor=600)) == tasks
