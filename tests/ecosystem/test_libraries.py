import json
import re
import threading
import time

import numpy as np
import pytest
from jupyter_client.manager import start_new_kernel
from torchdata.stateful_dataloader import StatefulDataLoader

import shmpool
from support import HELPERS, MIB, Made, Unloadable, pattern, python, unchanged

JOBS = HELPERS / "programs/library_jobs.py"
LIBRARIES = (
    "lightning transformers collators datasets torchvision geometric monai tensordict torchdata"
)
LOCAL = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
METHODS = pytest.mark.parametrize("method", ["fork", "forkserver"])

pytestmark = pytest.mark.timeout(700)


def compare(command, ranks=1, use="per_batch", method="fork"):
    def results(value):
        variables = LOCAL | {"SHMPOOL": value, "START_METHOD": method}
        out, _ = python(*command(value), env=variables, timeout=300)
        found = [json.loads(line) for line in re.findall("^RESULT (.*)", out, re.MULTILINE)]
        assert len(found) == ranks
        return sorted(found, key=lambda result: result["digest"])

    for stock, pooled in zip(results("0"), results("1"), strict=True):
        assert pooled["digest"] == stock["digest"]
        assert stock[use] == 0 and pooled[use] >= 1
    return stock, pooled


@METHODS
@pytest.mark.parametrize("name", LIBRARIES.split())
def test_same_batches_and_weights_through_the_pool(name, method):
    compare(lambda _: [JOBS, name], method=method)


def test_torchrl_collects_the_same_rollouts_through_the_sharing_pool():
    compare(lambda _: [JOBS, "torchrl"], use="shared_blocks")


@pytest.mark.parametrize("name", ["batchgenerators", "vector_environment"])
def test_same_arrays_through_the_sharing_pool(name):
    stock, pooled = compare(lambda _: [JOBS.with_name("array_jobs.py"), name], use="reserved")
    print(f"{name}: {pooled['per_s'] / stock['per_s']:.1f} times as fast as stock")


@METHODS
@pytest.mark.parametrize("launcher", ["torchrun", "mp.spawn"])
def test_ddp_gives_the_same_batches_and_weights_through_the_pool(launcher, method, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    start = torchrun if launcher == "torchrun" else []
    compare(lambda value: [*start, JOBS, launcher, tmp_path / value], ranks=2, method=method)


@pytest.mark.usefixtures("pool")
@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda _: pattern(0, 2 * MIB), shmpool.OutOfSharedMemoryError),
        (lambda _: threading.Lock(), TypeError),
        (lambda _: Unloadable(), ValueError),
        (lambda index: 1 / index, ZeroDivisionError),
    ],
)
def test_torchdata_gets_errors_in_the_batchs_place(make, kind):
    shmpool.enable(max_size="1MiB")
    with pytest.raises(kind):
        next(iter(StatefulDataLoader(Made(make), None, num_workers=1, timeout=60)))


@pytest.mark.usefixtures("pool")
def test_torchdata_state_that_cannot_be_pickled_raises():
    dataset = Made(pattern)
    dataset.state_dict, dataset.load_state_dict = lambda: {"f": lambda: 0}, print
    with pytest.raises(Exception, match="pickle"):
        iter(StatefulDataLoader(dataset, None, num_workers=1, timeout=60))


class Resumable:
    """Its state is too large for a pipe, and its array for a copy in each worker."""

    def __init__(self):
        self.array, self.pickles, self.seen = np.arange(MIB), 0, np.zeros(MIB, bool)

    def __getstate__(self):
        self.pickles += 1
        return vars(self)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.seen[index] = True
        return int(self.array[index]), np.flatnonzero(self.seen).tolist(), self.pickles

    def state_dict(self):
        return {"seen": self.seen.tobytes()}

    def load_state_dict(self, state):
        self.seen[:] = np.frombuffer(state["seen"], bool)


@pytest.mark.usefixtures("pool")
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_torchdata_pickles_its_dataset_for_each_worker_and_gives_each_its_own_state(method):
    options = {"num_workers": 2, "multiprocessing_context": method, "collate_fn": unchanged}
    first, resumed = (StatefulDataLoader(Resumable(), None, **options) for _ in range(2))
    batches = iter(first)
    assert [next(batches), next(batches)] == [(0, [0], 1), (1, [1], 2)]
    resumed.load_state_dict(first.state_dict())
    assert list(resumed) == [(n, list(range(n % 2, n + 1, 2)), 1 + n % 2) for n in range(2, 8)]


@pytest.mark.usefixtures("pool")
def test_torchdata_waits_for_each_busy_worker_as_long_as_on_stock(monkeypatch):
    def make(index):
        time.sleep(100 * (index >= 4))

    batches = iter(StatefulDataLoader(Made(make, 99), None, num_workers=4, collate_fn=unchanged))
    assert [next(batches) for _ in range(4)] == [None] * 4
    waits, kind, join = [], type(batches._workers[0]), type(batches._workers[0]).join
    monkeypatch.setattr(kind, "join", lambda self, timeout: waits.append(timeout) or join(self, 0))
    time.sleep(0.3)
    batches._shutdown_workers()
    assert waits == [5] * 4


CELL = """
import time, torch, shmpool
from support import Numbered, check_epoch, loader
if {pooled}:
    shmpool.enable(size="8MiB")
torch.manual_seed(0)
model, kept = torch.nn.Linear(1024, 1), []
for batch in loader(Numbered(64)):
    kept.append(batch)
    model(batch[0].float()).mean().backward()
    print("step", flush=True)
    time.sleep({pause})
check_epoch(kept, 64)
print("RESULT", model.weight.grad.double().sum().item(), shmpool.stats().allocations >= 64)
"""


def test_notebook_cell_runs_again_after_an_interrupt(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HELPERS))
    manager, client = start_new_kernel()

    def execute(pooled, pause):
        printed = []

        def listen(message):
            printed.append(message["content"].get("text", ""))
            if pause and "step" in printed[-1]:
                manager.interrupt_kernel()

        code = CELL.format(pooled=pooled, pause=pause)
        reply = client.execute_interactive(
            code, output_hook=listen, timeout=120, stop_on_error=False
        )
        return reply["content"].get("ename") or "".join(printed).split()[-2:]

    try:
        gradient, went_through = execute(pooled=False, pause=0)
        assert went_through == "False"
        assert execute(pooled=True, pause=60) == "KeyboardInterrupt"
        assert execute(pooled=True, pause=0) == [gradient, "True"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
