"""What the counters behind `shmpool status` cost, on the smallest batches.

The cost is far below the machine's drift. So one loader's workers switch their counters on and off
every few batches, and each such turn is compared with the next.
"""

import statistics
import time
from typing import Any

from torch.utils.data import DataLoader, default_collate

import shmpool
from measure import isolated, read_every_page
from shmpool._diagnostics.clock import Clock
from workloads import TRANSPORT, Repeated

WORKLOAD = TRANSPORT["tokens"]
PROCESSES, PAIRS, WORKERS = 16, 100, 2
TURN = 40  # batches
PREFETCHED = 2 * WORKERS  # so many at each end of a turn overlap another turn, and are not timed


class Alternating:
    """Default collate, in a worker that counts in every other turn."""

    def __init__(self) -> None:
        self.calls, self.switches = 0, (Clock.switch, lambda _clock, _activity: None)

    def __call__(self, samples: list[Any]) -> Any:
        turn, place = divmod(self.calls, TURN // WORKERS)
        if place == 0:
            Clock.switch = self.switches[turn % 2]
        self.calls += 1
        return default_collate(samples)


def measure() -> dict[str, float]:
    """The share of batches a second that is lost, and twice its standard error."""
    costs = [isolated(cost) for _ in range(PROCESSES)]
    return {"cost": statistics.mean(costs), "error": 2 * statistics.stdev(costs) / PROCESSES**0.5}


def cost() -> float:
    shmpool.enable()
    dataset = Repeated(WORKLOAD.make_samples(), 2 * PAIRS * TURN * WORKLOAD.batch_size)
    loader = DataLoader(dataset, WORKLOAD.batch_size, num_workers=WORKERS, collate_fn=Alternating())
    arrivals = []
    for batch in loader:
        read_every_page(batch)
        arrivals.append(time.perf_counter())
    firsts, lasts = arrivals[PREFETCHED::TURN], arrivals[TURN - PREFETCHED :: TURN]
    turns = [last - first for first, last in zip(firsts, lasts, strict=True)]
    pairs = zip(turns[::2], turns[1::2], strict=True)
    return 1 - statistics.median(without / counted for counted, without in pairs)
