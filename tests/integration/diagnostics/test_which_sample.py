"""An exception, a crash, a stall and a time-out each say which sample they came from."""

import ctypes
import os
import re
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, Subset

from failures import PINNED_OR_NOT, once_warned, patient
from forked import FORK, in_fork
from shmpool._loader.session import LoaderSession
from support import Made, Numbered, check, wait_until

ORDER = [40, 7, 93, 12, 55, 71, 3, 88, 26, 64, 19, 30]
BAD = 3  # the third of batch 1
AT_BAD = "in the dataset, at sample 3 of batch 1."

pytestmark = pytest.mark.usefixtures("pool")


def shuffled(action, kind=Numbered, **options):
    dataset = kind(100, visit=lambda index: index == BAD and action())
    return patient(dataset, 4, sampler=ORDER, **options)


def fail():
    raise KeyError("no such label")


def last_line_of(batches, kind=KeyError):
    with pytest.raises(kind) as caught:
        list(batches)
    return str(caught.value).splitlines()[-1]


@PINNED_OR_NOT
def test_exception_keeps_its_type_and_text_and_the_loop_goes_on(pin):
    batches = iter(shuffled(fail, pin_memory=pin))
    assert check(next(batches)) == ORDER[:4]
    with pytest.raises(KeyError) as caught:
        next(batches)
    assert str(caught.value).startswith("Caught KeyError in DataLoader worker process 1.\nOriginal")
    ending = f"KeyError: 'no such label'\nshmpool: the worker was {AT_BAD}\n"
    assert str(caught.value).endswith(ending)
    assert [check(batch) for batch in batches] == [ORDER[8:]]


class Batched(Numbered):
    """It goes through its indices twice, so their progress says nothing."""

    def __getitems__(self, indices):
        assert type(indices) is list
        return [self[index] for index in sorted(indices)]


def test_batch_is_listed_where_no_one_sample_is_to_blame():
    whole = "at batch 1 (samples 55, 71, 3, 88)."
    assert last_line_of(shuffled(fail, Batched)).endswith(f"in the dataset, {whole}")
    collate = lambda samples: samples[2][1] == BAD and fail()  # noqa: E731
    assert last_line_of(shuffled(int, collate_fn=collate)).endswith(f"in collate, {whole}")
    long = last_line_of(patient(Batched(1000, 4, lambda _: fail()), 1000))
    assert re.search(r"\(samples 0, 1, .*, 63 and 936 more\)\.$", long)


def test_sample_of_a_subset_is_given_by_its_index_in_the_subset():
    part = Subset(Numbered(100, visit=lambda index: index == BAD and fail()), ORDER)
    assert last_line_of(patient(part, 4)).endswith("at sample 6 of batch 1.")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": None, "sampler": ["a.jpg"]}, "sample 'a.jpg' of batch 0"),
        ({"batch_size": None, "sampler": [[4, 2]]}, "sample [4, 2] of batch 0"),
        ({"batch_size": 2, "sampler": [(1, 224), (2, 224)]}, "sample (1, 224) of batch 0"),
        ({"batch_size": 2, "sampler": np.array([8, 9])}, "sample 8 of batch 0"),
        ({"batch_sampler": [torch.tensor([8, 9])]}, "batch 0 (samples 8, 9)"),
    ],
)
def test_index_of_any_kind_is_shown(options, words):
    assert last_line_of(patient(Made(lambda _: fail()), **options)).endswith(f"at {words}.")


class Stream(IterableDataset):
    def __iter__(self):
        yield fail()


def test_no_sample_is_named_for_a_stream_or_for_a_failed_start():
    assert last_line_of(patient(Stream())) == "KeyError: 'no such label'"
    at_start = patient(Numbered(8), worker_init_fn=lambda _: fail())
    assert last_line_of(at_start) == "KeyError: 'no such label'"


def read_address_zero():
    ctypes.string_at(0)


def crash_on_a_thread():
    (thread := threading.Thread(target=read_address_zero)).start()
    thread.join()


def frames_in(message):
    return re.findall(r'File ".*", line \d+ in (\S+)', message)


@pytest.mark.parametrize(
    ("crash", "frames"),
    [
        (read_address_zero, ["string_at", "read_address_zero", "<lambda>", "__getitem__"]),
        (crash_on_a_thread, ["string_at", "read_address_zero"]),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), []),
        (lambda: os._exit(3), []),
    ],
    ids=["segfault", "on_a_thread", "killed", "exit"],
)
def test_death_gives_the_sample_and_no_frame_that_only_starts_the_worker(crash, frames):
    with pytest.raises(RuntimeError, match=f"It was {AT_BAD}") as caught:
        list(shuffled(crash))
    found = frames_in(str(caught.value))
    assert found[: len(frames)] == frames and (not frames or found[-1] == "fetch")


def test_death_gives_the_batch_once_another_process_has_the_workers_slot():
    batches = iter(shuffled(os.abort))
    batches._workers[1].join()
    (other := FORK.Process(target=int)).start()
    other.join()
    with pytest.raises(RuntimeError, match=r"It owed batch 1 \(samples 55, 71, 3, 88\)"):
        list(batches)


def sleep_natively_with_the_gil():
    ctypes.PyDLL(None).sleep(600)


def wait_for_threads():
    threads = [threading.Thread(target=lambda: time.sleep(600)) for _ in range(5)]
    for thread in threads:
        thread.start()
    threads[0].join()


@pytest.mark.usefixtures("early_warning")
@pytest.mark.parametrize(
    ("stall", "words"),
    [
        (
            wait_for_threads,
            r"(?s)in wait_for_threads\n.*in fetch\n5 other thread\(s\):\n[^\n]*\nThe",
        ),
        (sleep_natively_with_the_gil, "asleep.*Native code holds the GIL"),
    ],
)
def test_stall_warning_gives_the_sample(stall, words):
    batches = iter(shuffled(stall))
    assert check(next(batches)) == ORDER[:4]
    wait_until(
        lambda: getattr(LoaderSession.of(batches).watcher.group.member(1), "position", -1) == 2
    )
    with once_warned(batches._workers[1].kill) as messages, pytest.raises(RuntimeError):
        next(batches)
    assert f"It is {AT_BAD}" in messages[0] and re.search(words, messages[0])


def test_time_out_gives_the_sample_though_the_sampler_reuses_its_list():
    def refilling():
        indices = []
        for start in range(0, 12, 4):
            indices[:] = ORDER[start : start + 4]
            yield indices

    dataset = Numbered(100, visit=lambda index: index == BAD and time.sleep(600))
    batches = iter(patient(dataset, batch_sampler=refilling()))
    assert check(next(batches)) == ORDER[:4]
    wait_until(
        lambda: getattr(LoaderSession.of(batches).watcher.group.member(1), "position", -1) == 2
    )
    batches._timeout = 0.1
    with pytest.raises(RuntimeError, match=f"(?s)^DataLoader timed out.*It is {AT_BAD}"):
        next(batches)
    batches._workers[1].kill()


def stall_and_crash(index):
    if index == BAD:
        print(f"pid {os.getpid()}", flush=True)
        while not os.path.exists(os.environ["GATE"]):
            time.sleep(0.01)
        read_address_zero()


@pytest.mark.long
@pytest.mark.usefixtures("early_warning")
def test_worker_behind_a_launcher_that_does_not_exec_is_found(tmp_path, monkeypatch):
    def job():
        torch.multiprocessing.set_executable(str(launcher))
        dataset = Numbered(100, visit=stall_and_crash)
        options = {"sampler": ORDER, "num_workers": 1, "multiprocessing_context": "spawn"}
        batches = iter(patient(dataset, 4, **options))
        assert check(next(batches)) == ORDER[:4]
        with once_warned(gate.touch) as messages, pytest.raises(RuntimeError) as caught:
            next(batches)
        print(messages[0], caught.value)

    launcher, gate = tmp_path / "launcher", tmp_path / "open"
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    monkeypatch.setenv("GATE", str(gate))
    out = in_fork(job, seconds=90)
    pid = re.search(r"(?m)^pid \d+", out)[0]
    worker = rf"worker 0 \({pid}\)"
    assert re.search(
        rf"(?s){worker} owes batch 1.*in stall_and_crash.*{worker} died of signal 11", out
    )
    assert out.count(AT_BAD) == 2
