"""What a dataset of many small records costs as a SharedList, and as a plain list."""

import gc
import pickle
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import psutil
import torch.distributed as dist

from measure import FORK, MIB, isolated
from shmpool import SharedList
from suite import STOCK, Figures, Suite, Workload

RANKS, COUNT = 4, 1_000_000


def annotations(count: int) -> Iterator[dict[str, Any]]:
    for index in range(count):
        yield {
            "file_name": f"images/train/{index:012}.jpg",
            "image_id": index,
            "height": 400 + index % 200,
            "width": 600 + index % 300,
            "label": index % 1000,
            "box": [index / 7, index / 11, index / 13, index / 17],
        }


def size_of(kind: Any) -> int:
    before = psutil.Process().memory_info().rss
    records = kind(annotations(COUNT))
    assert len(records) == COUNT
    return psutil.Process().memory_info().rss - before


def held_by_ranks(count: int) -> int:
    """The shared memory that the ranks hold between them, once each has read every record."""
    results = FORK.SimpleQueue()

    def rank_main(rank: int, store: str) -> None:
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
        dataset = SharedList.once_per_node(lambda: annotations(count))
        assert sum(record["image_id"] for record in dataset) == count * (count - 1) // 2
        dist.barrier()
        # PSS divides each page among the processes that map it.
        maps = psutil.Process().memory_maps()
        results.put(sum(each.pss for each in maps if "memfd:" in each.path))
        dist.barrier()

    with tempfile.TemporaryDirectory() as directory:
        store = f"file://{directory}/store"
        ranks = [FORK.Process(target=rank_main, args=(rank, store)) for rank in range(RANKS)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    assert not any(rank.exitcode for rank in ranks)
    return sum(results.get() for _ in ranks)


def reads(count: int) -> Figures:
    shared = SharedList(annotations(count))
    pickles = [pickle.dumps(record, pickle.HIGHEST_PROTOCOL) for record in annotations(count)]
    gc.freeze()
    # The two alternate, so that drift falls on both alike.
    orders = [random.Random(seed).choices(range(count), k=50_000) for seed in range(15)]
    pairs = [(read_seconds(shared, order), loads_seconds(pickles, order)) for order in orders]
    return {
        "read_us": 1e6 * statistics.median(ours for ours, _ in pairs),
        "read_ratio": statistics.median(ours / bare for ours, bare in pairs),
    }


def read_seconds(shared: Sequence[object], order: list[int]) -> float:
    began = time.process_time()
    for index in order:
        shared[index]
    return (time.process_time() - began) / len(order)


def loads_seconds(pickles: list[bytes], order: list[int]) -> float:
    loads, began = pickle.loads, time.process_time()
    for index in order:
        loads(pickles[index])
    return (time.process_time() - began) / len(order)


def measure(source: str, _seconds: float) -> Figures:
    if source == STOCK:
        return {"dataset_mib": size_of(list) / MIB}
    size = isolated(lambda: size_of(SharedList))
    return {"dataset_mib": size / MIB, "copies": held_by_ranks(COUNT) / size} | reads(COUNT)


WORKLOAD = Workload("million", f"{COUNT:,} small dicts", measure, (STOCK, "SharedList"))
SUITES = {"records": Suite([WORKLOAD], rounds=1)}
