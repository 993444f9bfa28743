import json
import re
import threading
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from torchdata.stateful_dataloader import StatefulDataLoader

import shmpool
from support import MIB, TESTS, Made, Unloadable, pattern, python

JOBS = Path(__file__).with_name("jobs.py")
LIBRARIES = (
    "lightning transformers collators datasets torchvision geometric monai tensordict torchdata"
)
LOCAL = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}

pytestmark = pytest.mark.timeout(400)


def compare(command, ranks=1, use="per_batch"):
    def results(value):
        out, _ = python(*command(value), env=LOCAL | {"SHMPOOL": value})
        found = [json.loads(line) for line in re.findall("^RESULT (.*)", out, re.MULTILINE)]
        assert len(found) == ranks
        return sorted(found, key=lambda result: result["digest"])

    for stock, pooled in zip(results("0"), results("1"), strict=True):
        assert pooled["digest"] == stock["digest"]
        assert stock[use] == 0 and pooled[use] >= 1


@pytest.mark.parametrize("name", LIBRARIES.split())
def test_same_batches_and_weights_through_the_pool(name):
    compare(lambda _: [JOBS, name])


def test_torchrl_collects_the_same_rollouts_through_the_sharing_pool():
    compare(lambda _: [JOBS, "torchrl"], use="shared_blocks")


@pytest.mark.parametrize("launcher", ["torchrun", "mp.spawn"])
def test_ddp_gives_the_same_batches_and_weights_through_the_pool(launcher, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    start = torchrun if launcher == "torchrun" else []
    compare(lambda value: [*start, JOBS, launcher, tmp_path / value], ranks=2)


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
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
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
