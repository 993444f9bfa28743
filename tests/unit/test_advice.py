"""The advice is a function of an epoch's figures: it names the largest part of the loop's wait."""

import dataclasses
import os
import re

import pytest

from shmpool._diagnostics.epochs import advice, capacity
from shmpool._diagnostics.epochs.figures import EpochReport, Figures
from shmpool._diagnostics.epochs.vitals import Vitals

FIELDS = {field.name for field in dataclasses.fields(EpochReport)}


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(capacity, "MACHINE", 16)
    monkeypatch.setattr(os, "environ", {})


def epoch(waited, work=(1, 1, 1, 1), **changes):
    """Ten seconds and 100 batches. `work` is each worker's, in the dataset and on a core."""
    report = {"batches": 100, "seconds": 10, "waited_seconds": waited, "workers": len(work)}
    report |= {"dataset_seconds": sum(work), "user_cpu_seconds": sum(work)}
    report |= {name: changes.pop(name) for name in FIELDS & changes.keys()}
    by_worker = {
        "work_seconds": dict(enumerate(work)),
        "batches": {worker: report["batches"] / len(work) for worker in range(len(work))},
        "vitals": [Vitals()] * len(work),
    }
    return Figures(EpochReport(**report), **by_worker | changes)


BUSY = (10,) * 4
START = {"first_wait_seconds": 2.1, "startup_seconds": 2}
SLOW_SAMPLE = {"slowest_sample": 17, "slowest_sample_seconds": 3, "outlier_seconds": 3}
JOBS = {
    "slow sampler": (epoch(9, sampler_seconds=8.9), r"make the sampler faster. It took 8.90 s"),
    "slow sampler, no workers": (epoch(9, (), sampler_seconds=6), "make the sampler faster"),
    "slow start": (epoch(2.1, **START), r"set persistent_workers=True.* 2.00 s of 10.00 s, and"),
    "slow first samples": (
        epoch(2.1, warmup_seconds=2, **START),
        "set persistent_workers=True.*first sample",
    ),
    "slow start, once": (epoch(2.1, (6,) * 4, is_persistent=True, **START), None),
    "one slow sample": (epoch(3, **SLOW_SAMPLE), r"look at .* sample 17, took 3.00 s"),
    "slow sample in a stream": (
        epoch(3, **SLOW_SAMPLE | {"slowest_sample": None}),
        "look at the slowest samples. The slowest took 3.00 s",
    ),
    "slow sample, slower dataset": (epoch(8, (7,) * 4, **SLOW_SAMPLE), "use more workers"),
    "slow collate": (
        epoch(9, BUSY, dataset_seconds=2, collate_seconds=38, vitals=[Vitals(cpus=(0, 1))]),
        "make collate_fn faster. It took 95%",
    ),
    "one shard": (epoch(9, (10,), workers=4, empty_workers=3), "split .* 3 of 4 workers got no"),
    "three shards": (epoch(9, (10,) * 3, workers=4, empty_workers=1), "split .* 1 of 4 workers"),
    "laggard": (epoch(9, (1, 10, 1, 1), slowest_sample=5), "worker 1 lags"),
    "laggard of two": (epoch(9, (10, 1), is_stream=True), "worker 0 lags"),
    "slow samples in whole batches": (epoch(9, (10, 1)), "look at the slowest samples.* If "),
    "one batch more is no lag": (
        epoch(10, (10, 5, 5, 5), batches=5, user_cpu_seconds=0),
        "use more workers: try num_workers=5",
    ),
    "first batches": (
        epoch(2, (6,) * 4, is_persistent=True, first_wait_seconds=2, epochs=4),
        "make the epochs longer.* each epoch's first batch, for 0.50 s",
    ),
    "no workers": (epoch(7.5, (), trainer_cpu_seconds=10), r"try num_workers=4\. With no workers"),
    "no workers, no step": (epoch(10, (), trainer_cpu_seconds=10), r"try num_workers=16\."),
    "no workers, a stream": (epoch(9, (), is_stream=True), "try num_workers.* part of the stream"),
    "no workers, tiny batches": (epoch(9, (), batches=500_000), "use larger batches"),
    "no workers, no wait": (epoch(0.2, ()), None),
    "storage": (epoch(7.5, BUSY, user_cpu_seconds=1), r"use more .*=8\..* If .* lock"),
    "one lock": (epoch(9, (10, 10), user_cpu_seconds=10), r"use more .*=4\..* If .* lock"),
    "no workers, a wait": (epoch(9, (), trainer_cpu_seconds=1), r"try num_workers=2\..* If "),
    "storage, no step": (epoch(10, BUSY, user_cpu_seconds=0), r"use more .*num_workers=8\."),
    "free cores": (epoch(9, BUSY), r"use more .*num_workers=16\. The workers were busy"),
    "no free cores": (epoch(9, (10,) * 16), "make the samples cheaper.*would not help"),
    "far too many workers": (
        epoch(9, (10,) * 40, user_cpu_seconds=160),
        "use fewer workers. 40 of them take turns on 16",
    ),
    "pickles": (
        epoch(9, BUSY, dataset_seconds=5, sending_seconds=35, pickled_bytes=100 << 20),
        "return tensors .* 1 MiB of each batch is pickled",
    ),
    "pickles, with one worker on a slower core": (
        epoch(9, (10, 4), dataset_seconds=1, sending_seconds=13, pickled_bytes=100 << 20),
        "return tensors .* 1 MiB of each batch is pickled",
    ),
    "pickles that are slow to open": (
        epoch(8, receiving_seconds=7.5, pickled_bytes=100 << 20),
        "return tensors .* receiving",
    ),
    "copies": (
        epoch(9, BUSY, dataset_seconds=5, sending_seconds=35, copied_bytes=800 << 20),
        "build each batch in collate_fn.* 8 MiB",
    ),
    "tiny batches": (epoch(8, batches=50_000), "use larger batches"),
    "full pool": (epoch(4, held_back_seconds=20, need=1 << 30), "raise max_size.* 1 GiB"),
    "uneven batches": (epoch(2, (7,) * 4), "raise prefetch_factor.* If "),
    "spare workers": (epoch(0.1), "use fewer workers.* num_workers=1 would keep up"),
    "just enough workers": (epoch(0.1, (8,) * 4), None),
    "too short to matter": (epoch(0.05, (0.01,), seconds=0.06), None),
    "no batch yet": (epoch(0, (), batches=0, seconds=0), None),
}


@pytest.mark.parametrize("job", JOBS)
def test_advice_names_the_largest_part_of_the_wait(job):
    figures, expected = JOBS[job]
    words = advice.for_epoch(figures)
    assert words is None if expected is None else re.match(expected, words), words


def test_ranks_share_the_machines_cores():
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    assert "num_workers=8." in advice.for_epoch(epoch(9, BUSY))


def test_sum_of_epochs_adds_times_and_keeps_the_slowest_sample():
    total = epoch(2, private_bytes=5) + epoch(3, private_bytes=7, **SLOW_SAMPLE)
    report = total.report
    assert (total.epochs, report.batches, report.waited_seconds, report.workers) == (2, 200, 5, 4)
    assert (report.slowest_sample, report.slowest_sample_seconds) == (17, 3)
    assert report.private_bytes == 5 and total.work_seconds == dict.fromkeys(range(4), 2)
