"""What the counters behind `shmpool status` and `epoch_report` cost, on the smallest batches.

The cost is far below the machine's drift. So one loader's workers switch their counters on and off
every few batches, and each such turn is compared with the next.
"""

import statistics
import time
from typing import Any

from torch.utils.data import DataLoader, default_collate

import shmpool
from measure import isolated, read_every_page
from report import table
from shmpool._diagnostics.clock import Clock
from shmpool._diagnostics.vitals import Gauges
from shmpool._loader.worker import _Worker
from workloads import TRANSPORT, Repeated

WORKLOAD = TRANSPORT["tokens"]
PROCESSES, PAIRS, WORKERS = 16, 100, 2
TURN = 40  # batches
PREFETCHED = 2 * WORKERS  # so many at each end of a turn overlap another turn, and are not timed


class Alternating:
    """Default collate, in a worker that counts in every other turn."""

    def __init__(self) -> None:
        self.calls = 0
        self.counting = Clock.switch, Gauges.read, _Worker._follow
        self.idle = (lambda _clock, _activity: None), (lambda *_: None), (lambda _, task: task)

    def __call__(self, samples: list[Any]) -> Any:
        turn, place = divmod(self.calls, TURN // WORKERS)
        if place == 0:
            Clock.switch, Gauges.read, _Worker._follow = self.idle if turn % 2 else self.counting
        self.calls += 1
        return default_collate(samples)


def main() -> None:
    costs = [isolated(cost) for _ in range(PROCESSES)]
    mean, error = statistics.mean(costs), 2 * statistics.stdev(costs) / PROCESSES**0.5
    heads = ["Batches a second that are lost", "Twice the standard error"]
    print(table(heads, [[f"{mean:.1%}", f"{error:.1%}"]]))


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


if __name__ == "__main__":
    main()
