"""`shmpool status` looks at a job from outside."""

import contextlib
import io
import json
import multiprocessing
import os
import signal
import struct
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import shmpool
from failures import SlowToUnpickle
from shmpool import __main__ as command
from shmpool._base.runtime import runtime
from support import MIB, Numbered, check, check_epoch, loader, python, wait_until

FORK = multiprocessing.get_context("fork")


def status(*arguments):
    """In this process, which is quicker than in a new interpreter."""
    out, err = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(2))
    handler = signal.getsignal(signal.SIGPIPE)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"stdout": out, "stderr": err}.items():
            patch.setattr(sys, name, value)
        patch.setattr(sys, "argv", ["shmpool", "status", *map(str, arguments)])
        code = command.main()
    signal.signal(signal.SIGPIPE, handler)
    return code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode()


def train(pipe):
    def stall(index):
        while index == 6:
            time.sleep(0.01)

    os.setsid()
    Path("/proc/self/comm").write_text("evil\x1b[2J\nname")
    shmpool.enable(size="16MiB", max_size="64MiB")
    shared = torch.empty(0).set_(torch.UntypedStorage._new_shared(4 * MIB)).fill_(1)
    batches = iter(loader(Numbered(8, MIB, stall), multiprocessing_context="fork"))
    kept = [next(batches) for _ in range(3)]
    pipe.send([worker.pid for worker in batches._workers])
    pipe.recv()
    check_epoch(kept, 6)
    check_epoch(loader(Numbered(4), multiprocessing_context="fork"), 4)
    pipe.send(check(kept[0]) and shared.sum().item())


@pytest.fixture
def job():
    """A fork server's child has none of the pools and blocks that earlier tests have left here."""
    here, there = FORK.Pipe()
    trainer = multiprocessing.get_context("forkserver").Process(target=train, args=(there,))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("batch_pool", "sharing_pool"):  # or the child would be given them
            patch.setattr(runtime, name, None)
        trainer.start()
    try:
        assert here.poll(60)
        yield trainer.pid, here.recv(), here
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(trainer.pid, signal.SIGKILL)
        trainer.join()


def processes_of(pid):
    code, out, err = status(pid, "--json")
    assert (code, err) == (0, "")
    report = json.loads(out)
    return report, {each["pid"]: each for each in report["processes"]}


def test_any_pid_of_a_job_shows_its_pools_and_what_each_worker_is_doing(job):
    trainer, (idle, stuck), _ = job
    wait_until(lambda: (processes_of(idle)[1][stuck]["seconds"] or 0) > 0.3)
    report, processes = processes_of(stuck)
    [batches] = [pool for pool in report["pools"] if pool["pid"] == trainer and pool["max_size"]]
    assert (batches["reserved_bytes"], batches["max_size"]) == (16 * MIB, 64 * MIB)
    assert batches["used_bytes"] == 6 * MIB + 48 <= batches["peak_used_bytes"]
    assert 0 < report["memory"]["available"] <= report["memory"]["limit"]
    assert processes[trainer]["role"] == "trainer"
    assert processes[trainer]["held_bytes"] == 10 * MIB + 48
    facts = ["role", "worker_id", "activity", "batch"]
    assert [processes[stuck][key] for key in facts] == ["worker", 1, "in the dataset", 3]
    assert [processes[idle][key] for key in facts] == ["worker", 0, "idle", None]
    assert 0 < processes[idle]["private_bytes"] < processes[trainer]["private_bytes"]


def fork_helpers(pipe):
    def help_out(size):
        kept = b"x" * size, torch.empty(0).set_(torch.UntypedStorage._new_shared(4096))
        pipe.send(os.getpid())
        time.sleep(600)
        return kept

    os.setsid()
    runtime.batch_pool = runtime.sharing_pool = None
    shmpool.enable(size="4MiB")
    kept = b"x" * (128 * MIB), torch.empty(0).set_(torch.UntypedStorage._new_shared(4096))
    for size in (0, 64 * MIB):
        FORK.Process(target=help_out, args=(size,)).start()
    time.sleep(600)
    return kept


def test_what_forked_children_share_with_their_parent_is_counted_once():
    here, there = FORK.Pipe()
    parent = FORK.Process(target=fork_helpers, args=(there,))
    parent.start()
    try:
        children = [here.poll(60) and here.recv() for _ in range(2)]
        shown = {pid: each["private_bytes"] for pid, each in processes_of(parent.pid)[1].items()}
        for pid in children:
            assert shown[pid] == pytest.approx(
                psutil.Process(pid).memory_full_info().uss, abs=4 * MIB
            )
        assert 128 * MIB < shown[parent.pid] < 160 * MIB
    finally:
        os.killpg(parent.pid, signal.SIGKILL)
        parent.join()


@pytest.mark.usefixtures("pool")
def test_worker_that_is_reading_its_dataset_is_shown_as_starting(tmp_path):
    dataset, began = Numbered(4), time.monotonic()
    dataset.gate = SlowToUnpickle(tmp_path / "open")
    batches = iter(loader(dataset, num_workers=1, multiprocessing_context="spawn"))
    try:
        wait_until((tmp_path / "reached").exists)
        worker = processes_of(os.getpid())[1][batches._workers[0].pid]
    finally:
        dataset.gate.path.touch()
    assert [worker[key] for key in ("role", "activity", "batch")] == ["worker", "starting", None]
    assert worker["seconds"] < time.monotonic() - began
    check_epoch(batches, 4)


class LooksAtItself(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([processes_of(os.getpid())[1][os.getpid()]["activity"]])


@pytest.mark.usefixtures("pool")
def test_worker_that_opens_an_iterable_dataset_is_shown_as_starting_in_every_epoch():
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    epoch = loader(LooksAtItself(), None, **options)
    assert [*epoch, *epoch, *epoch] == ["starting"] * 3


def test_stopped_job_is_shown_in_printable_text_and_is_not_harmed(job):
    trainer, (_, stuck), pipe = job
    wait_until(lambda: processes_of(trainer)[1][stuck]["batch"] == 3)
    os.killpg(trainer, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(stuck).status() == psutil.STATUS_STOPPED)
    files = [file for file in Path(f"/proc/{trainer}/fd").iterdir() if file.is_file()]
    pools = [file for file in files if "memfd:shmpool" in os.readlink(file)]
    before = [file.stat().st_blocks for file in pools]
    code, out, _ = status(trainer)
    assert code == 0 and "evil?[2J?name" in out and out.replace("\n", "").isprintable()
    assert "in the dataset for" in out and "(batch 3) [stopped]" in out
    assert f"batch pool of {trainer}: 16 MiB reserved, 6 MiB used" in out
    listed = json.loads(status("--json")[1])["jobs"]
    assert any(each["pid"] == trainer for found in listed for each in found["processes"])
    assert status()[1].split()[:2] == ["PID", "PROCESSES"]
    assert before and [file.stat().st_blocks for file in pools] == before
    os.killpg(trainer, signal.SIGCONT)
    pipe.send("go on")
    assert pipe.poll(60) and pipe.recv() == MIB


def assert_one_line(result, words):
    code, out, err = result
    assert (code, out, len(err.splitlines())) == (1, "", 1) and words in err


def test_pid_that_is_gone_or_has_no_pool_gets_one_line():
    sleeper = psutil.Popen(["sleep", "60"])
    assert_one_line(status(sleeper.pid), "has no pool")
    sleeper.kill()
    sleeper.wait()
    for pid in (sleeper.pid, 0, 10**30):
        assert_one_line(status(pid), f"there is no process {pid}")


@pytest.mark.parametrize(
    ("header", "words"),
    [(struct.pack("8sQ", b"shmpool", 999), "layout version 999"), (b"other", "has no pool")],
)
def test_pool_of_another_layout_gets_one_line(header, words, tmp_path):
    with open(tmp_path / "shmpool-abcdef", "w+b") as file:
        file.write(header.ljust(4096, b"\0"))
        file.flush()
        os.unlink(file.name)
        sleeper = psutil.Popen(["sleep", "60"], stdin=file)
    try:
        assert_one_line(status(sleeper.pid), words)
    finally:
        sleeper.kill()
        sleeper.wait()


@pytest.mark.usefixtures("pool")
@pytest.mark.parametrize("name", ["shmpool-trace.json", "shmpool-output"])
def test_deleted_file_that_is_named_like_a_pool_does_not_hide_the_job(name, tmp_path):
    with open(tmp_path / name, "w+b", buffering=0) as file:
        file.write(b"shmpool: a line of a log\n" * 1000)
        os.unlink(file.name)
        assert processes_of(os.getpid())[1][os.getpid()]["role"] == "trainer"
        listed = json.loads(status("--json")[1])["jobs"]
    assert any(each["pid"] == os.getpid() for found in listed for each in found["processes"])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_pid_of_another_user_gets_one_line(job, monkeypatch):
    # The other user may be unable to read the interpreter, the checkout or its metadata.
    parser = command._parser()
    monkeypatch.setattr(command, "_parser", lambda: parser)

    def look():
        status(job[0])  # to import all that it needs while it still may
        os.setuid(65534)
        assert_one_line(status(job[0]), "belongs to another user")

    child = FORK.Process(target=look)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_command_runs_by_itself_and_without_torch(job):
    out, err = python("-X", "importtime", "-m", "shmpool", "status", job[0])
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert "worker 1" in out and all(line.startswith("import time:") for line in err.splitlines())
    assert "psutil" in imported and not imported & {"torch", "numpy"}
