"""What a dataset of many small records costs as a SharedList, and as a plain list."""

import functools
import gc
import multiprocessing
import os
import pickle
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import psutil
import torch.distributed as dist
from torch.utils.data import DataLoader

from measure import isolated, prepare
from shmpool import SharedList

RANKS = 4
MIB = 1 << 20


def measure(count: int = 1_000_000) -> dict[str, float]:
    """The three figures are ``growth_share``, ``copies`` and ``read_ratio``."""
    plain = isolated(functools.partial(epoch, list, count))
    shared = isolated(functools.partial(epoch, SharedList, count))
    return {
        "records": count,
        "plain_mib": plain["size"] / MIB,
        "plain_growth_mib": plain["growth"] / MIB,
        "shared_mib": shared["size"] / MIB,
        "shared_growth_mib": shared["growth"] / MIB,
        "growth_share": shared["growth"] / plain["size"],
        "copies": held_by_ranks(count) / shared["size"],
    } | isolated(functools.partial(reads, count))


def table(result: dict[str, float]) -> str:
    rows = {
        "Memory of the records": (
            f"{result['plain_mib']:.0f} MiB",
            f"{result['shared_mib']:.0f} MiB",
        ),
        "Growth of a worker's private memory in an epoch": (
            f"{result['plain_growth_mib']:.0f} MiB",
            f"{result['shared_growth_mib']:.1f} MiB, or {result['growth_share']:.1%} of the plain"
            " list",
        ),
        f"Copies that {RANKS} ranks hold": ("one each", f"{result['copies']:.2f}"),
        "A read, in random order": (
            "no unpickling",
            f"{result['read_us']:.2f} µs, or {result['read_ratio']:.2f} times `pickle.loads`",
        ),
    }
    head = [f"| {result['records']:,.0f} records | `list` | `SharedList` |", "| --- | --- | --- |"]
    return "\n".join([*head, *(f"| {name} | {' | '.join(row)} |" for name, row in rows.items())])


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


def private_bytes(batch: list[dict[str, Any]]) -> int:
    """A collate that reads every field, and returns its worker's private memory."""
    pickle.dumps(batch)
    return psutil.Process().memory_full_info().uss


def epoch(kind: Any, count: int) -> dict[str, float]:
    """The memory that the records take, and the most by which one of two workers grows."""
    gc.freeze()
    before = psutil.Process().memory_info().rss
    dataset = kind(annotations(count))
    size = psutil.Process().memory_info().rss - before
    sizes = list(DataLoader(dataset, 256, shuffle=True, num_workers=2, collate_fn=private_bytes))
    # The workers take turns.
    return {"size": size, "growth": max(max(sizes[turn::2]) - sizes[turn] for turn in (0, 1))}


def held_by_ranks(count: int) -> int:
    """The shared memory that the ranks hold between them, once each has read every record."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def rank_main(rank: int, store: str) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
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
        ranks = [context.Process(target=rank_main, args=(rank, store)) for rank in range(RANKS)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    assert not any(rank.exitcode for rank in ranks)
    return sum(results.get() for _ in ranks)


def reads(count: int) -> dict[str, float]:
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


if __name__ == "__main__":
    prepare()
    print(table(measure()))
