"""SHMPOOL_TRACE writes a timeline of the loop and its workers, and never stops the job."""

import itertools
import json
import os
import resource
import signal
import time

import pytest
from torch.utils.data import DataLoader

import shmpool
from forked import FORK, Warnings, in_fork
from shmpool._base import config
from shmpool._diagnostics.epochs import account, trace_file
from support import MIB, Numbered, call, check, check_epoch, items, loader

pytestmark = pytest.mark.usefixtures("no_pool_yet")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMPOOL_TRACE", str(tmp_path / "trace.json"))
    return tmp_path / "trace.json"


def tracks_of(path):
    """The spans of each track, by its name. They must nest, or Perfetto would drop them."""
    events = json.loads(path.read_text())
    names = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    tracks = {name: [] for name in names.values()}
    for each in sorted(events, key=lambda each: (each.get("ts", 0), -each.get("dur", 0))):
        if each["ph"] == "X":
            tracks[names[each["tid"]]].append(each)
    for spans in tracks.values():
        ends = []
        for span in spans:
            ends = [end for end in ends if end > span["ts"]] + [span["ts"] + span["dur"]]
            assert span["dur"] >= 0 and ends == sorted(ends, reverse=True)
    return tracks


def batches_in(spans, name):
    return [span["args"]["batch"] for span in spans if span["name"] == name]


def forked(dataset, **options):
    return loader(dataset, multiprocessing_context="fork", **options)


def slow_at_five(index):
    time.sleep(0.2 if index == 5 else 0.001)


@pytest.mark.parametrize(
    "method",
    ["fork", *(pytest.param(each, marks=pytest.mark.long) for each in ("spawn", "forkserver"))],
)
@pytest.mark.parametrize("is_persistent", [False, True], ids=["new_workers", "persistent"])
def test_trace_shows_the_loop_each_worker_and_the_pool(path, method, is_persistent):
    shmpool.enable()
    options = {"multiprocessing_context": method, "persistent_workers": is_persistent}
    batches = loader(Numbered(12, MIB, slow_at_five), **options)
    for _ in range(2):
        check_epoch(batches, 12)
    tracks = tracks_of(path)
    assert list(tracks) == ["loop (Numbered)", "worker 0 (Numbered)", "worker 1 (Numbered)"]
    loop, *workers = tracks.values()
    assert batches_in(loop, "waiting for data") == [*range(6)] * 2
    for worker_id, spans in enumerate(workers):
        assert [span["name"] for span in spans] == 2 * [
            "start",
            *3 * ["dataset", "collate", "sending"],
        ]
        assert batches_in(spans, "collate") == [*range(worker_id, 6, 2)] * 2
    slow = [span for span in workers[0] if span["args"].get("slowest_sample") == 5]
    assert batches_in(slow, "dataset") == [2, 2]
    assert all(span["dur"] >= 1000 * span["args"]["slowest_sample_ms"] >= 2e5 for span in slow)
    used = [each["args"]["used MiB"] for each in json.loads(path.read_text()) if each["ph"] == "C"]
    assert 2 <= max(used) <= 16


def test_waits_for_room_are_shown(path):
    shmpool.enable(max_size="20MiB")
    for batch in forked(Numbered(16, 3 * MIB)):
        assert check(batch)
        time.sleep(0.02)
    assert batches_in(itertools.chain(*tracks_of(path).values()), "waiting for room")


def test_loaders_that_run_at_once_have_tracks_of_their_own(path):
    shmpool.enable()
    next(iter(DataLoader(Numbered(4))))
    both = zip(DataLoader(Numbered(4)), forked(Numbered(8), num_workers=1), strict=True)
    assert len(list(both)) == 4
    tracks = tracks_of(path)
    assert list(tracks) == ["loop (Numbered)", "loop (Numbered #2)", "worker 0 (Numbered #2)"]
    assert batches_in(tracks["loop (Numbered)"], "waiting for data") == [0, 0, 1, 2, 3]


def test_loader_inside_a_worker_writes_no_file(path):
    shmpool.enable()
    assert list(items(lambda _: len(list(DataLoader(range(3)))), 2)) == [3, 3]
    assert os.listdir(path.parent) == [path.name] and len(tracks_of(path)) == 2


def test_trace_of_a_hung_job_is_whole_after_a_kill(path):
    def hang_at_three(index):
        if index == 3:
            while next(path.parent.iterdir()).read_text().count("waiting for data") != 3:
                time.sleep(0.02)
            os.killpg(0, signal.SIGKILL)

    def job():
        shmpool.enable()
        list(items(hang_at_three, 9))

    in_fork(job, status=-signal.SIGKILL)
    [written] = path.parent.iterdir()
    assert batches_in(tracks_of(written)["worker 0 (Made)"], "dataset") == [0, 1, 2]


def test_endless_job_keeps_its_latest_events_in_two_files(path, monkeypatch):
    monkeypatch.setattr(trace_file, "LARGEST", 4000)
    shmpool.enable()
    batches = items(int, 4, persistent_workers=True)
    for _ in range(40):
        assert list(batches) == [0, 1, 2, 3]
    time.sleep(0.05)
    last = time.monotonic()
    list(batches)
    files = sorted(path.parent.iterdir())
    assert [each.name for each in files] == ["trace.json", "trace.json.1"]
    assert all(each.stat().st_size < 10_000 and len(tracks_of(each)) == 2 for each in files)
    assert tracks_of(path)["loop (Made)"][-1]["ts"] > 1e6 * last


def test_very_fast_loader_is_thinned_out_but_for_its_long_spans(path):
    shmpool.enable()
    began = time.monotonic()
    assert len(list(items(lambda index: index == 1500 and time.sleep(0.02), 2000))) == 2000
    most = 102 + (time.monotonic() - began) / 0.01
    loop, worker = tracks_of(path).values()
    for batches in (batches_in(loop, "waiting for data"), batches_in(worker, "dataset")):
        assert batches[:20] == [*range(20)] and len(batches) <= most
    assert 1500 in batches_in(worker, "dataset")


def load(length):
    check_epoch(forked(Numbered(length)), length)


def test_each_rank_and_each_child_writes_a_file_of_its_own(path):
    def child(rank):
        os.environ["RANK"] = rank
        load(4)

    shmpool.enable()
    load(2)
    children = [FORK.Process(target=child, args=(rank,)) for rank in ("0", "1", "")]
    for each in children:
        each.start()
    for each in children:
        each.join(60)
    call(load, 6, env={"SHMPOOL": "1", "SHMPOOL_TRACE": str(path)})  # finds the file taken
    counts = {
        each.name: len(batches_in(tracks_of(each)["loop (Numbered)"], "waiting for data"))
        for each in path.parent.iterdir()
    }
    own = ["trace.rank0.json", "trace.rank1.json", f"trace.pid{children[2].pid}.json"]
    assert [counts.pop(name) for name in (path.name, *own)] == [1, 2, 2, 2]
    assert list(counts.values()) == [3]


@pytest.mark.parametrize(
    "name", [".", "new/", "missing/trace.json", "file/trace.json", "fifo", "x" * 300, "/dev/full"]
)
def test_path_that_cannot_be_written_gets_one_warning(name, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "fifo")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHMPOOL_TRACE", name)
    shmpool.enable()
    with Warnings() as warnings:
        load(4)
        load(4)
    [warning] = warnings.messages
    assert "cannot write the trace" in warning and name in warning and "job goes on" in warning
    assert sorted(os.listdir()) == ["fifo", "file"]


@pytest.mark.parametrize(
    ("name", "rank"), [("/dev/stdout", ""), ("/dev/fd/7", ""), ("log", ""), ("/dev/fd/1", "0")]
)
def test_file_that_the_job_has_open_is_not_overwritten(name, rank, tmp_path, monkeypatch):
    def job():
        os.dup2(os.open("log", os.O_WRONLY | os.O_APPEND), 7 if "7" in name else 1)
        shmpool.enable()
        with Warnings() as warnings:
            list(DataLoader(range(2)))
        assert len(warnings.containing("the job has it open")) == 1

    (tmp_path / "log").write_text("earlier lines\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHMPOOL_TRACE", name)
    monkeypatch.setenv("RANK", rank)
    in_fork(job)
    assert (tmp_path / "log").read_text() == "earlier lines\n" and os.listdir() == ["log"]


def test_trace_that_runs_out_of_room_stays_valid(path):
    def job():
        shmpool.enable()
        load(4)
        [mine] = path.parent.iterdir()
        batches = forked(Numbered(40), persistent_workers=True)
        running = iter(batches)
        resource.setrlimit(resource.RLIMIT_FSIZE, (mine.stat().st_size + 500, -1))
        with Warnings() as warnings:
            assert len([check(batch) for batch in running]) == 20
            check_epoch(batches, 40)
        assert len(warnings.containing("The trace ends here")) == 1
        assert batches_in(tracks_of(mine)["loop (Numbered)"], "waiting for data")[:2] == [0, 1]

    in_fork(job)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (' "my trace.json"\r', "my trace.json"),
        ("'~/a.json'", "home/a.json"),
        ("On", "shmpool-trace.json"),
        ("0", None),
        (" ", None),
    ],
)
def test_path_is_read_as_people_type_it(typed, meant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SHMPOOL_TRACE", typed)
    assert config.read().trace == (meant and str(tmp_path / meant))


def test_trace_and_advice_follow_the_loaders_own_pool_when_another_is_started(path, tmp_path):
    shmpool.enable(max_size="20MiB")
    batches = forked(Numbered(16, 3 * MIB), persistent_workers=True)
    epoch = iter(batches)
    shmpool.enable(directory=tmp_path)
    for batch in epoch:
        assert check(batch)
        time.sleep(0.05)
    used = [each["args"]["used MiB"] for each in json.loads(path.read_text()) if each["ph"] == "C"]
    assert max(used) >= 6
    assert account._latest[id(batches)].figures().need > 20 * MIB
