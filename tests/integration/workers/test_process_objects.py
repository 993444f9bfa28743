"""A Process's own attributes are the program's, and a loader may start its workers in any way."""

import argparse
import concurrent.futures
import multiprocessing
import signal

import pytest
import torch

import shmpool
from carriers import PATIENCE, methods
from forked import in_fork
from support import FEW_CORES, Numbered, check_epoch, loader

pytestmark = [pytest.mark.usefixtures("pool"), pytest.mark.filterwarnings(FEW_CORES)]


class Keeping:
    def __init__(self, pipe):
        super().__init__()
        self._args = self._target = argparse.Namespace(rate=3)
        self._config, self.pipe = {"authkey": self._config["authkey"]}, pipe

    def run(self):
        self.pipe.send(
            (self._args, list(self._config), torch.multiprocessing.get_sharing_strategy())
        )


class Forked(Keeping, multiprocessing.context.ForkProcess):
    pass


class Served(Keeping, multiprocessing.context.ForkServerProcess):
    pass


@pytest.mark.parametrize("kind", [Forked, Served])
def test_subclass_may_keep_its_own_args_and_config(kind):
    mine, theirs = multiprocessing.Pipe()
    child = kind(theirs)
    names = list(vars(child))
    child.start()
    assert mine.poll(PATIENCE) and mine.recv() == (
        argparse.Namespace(rate=3),
        ["authkey"],
        "shmpool",
    )
    child.join()
    assert set(vars(child)) <= {*names, "_sentinel"}


@pytest.mark.parametrize("method", methods("forkserver"))
@pytest.mark.parametrize("order", ["in turn", "backwards", "on threads"])
def test_loader_may_make_all_its_workers_before_it_starts_them(method, order, monkeypatch):
    context, made = multiprocessing.get_context(method), []
    start = context.Process.start

    def start_after_the_last(process):
        made.append(process)
        if len(made) < 3:
            return
        if order == "on threads":
            with concurrent.futures.ThreadPoolExecutor(3) as threads:
                list(threads.map(start, made))
        else:
            list(map(start, made if order == "in turn" else made[::-1]))

    monkeypatch.setattr(context.Process, "start", start_after_the_last)
    batches = loader(Numbered(24), num_workers=3, multiprocessing_context=context)
    check_epoch(batches, 24)
    report = shmpool.epoch_report(batches)
    assert report.uncopied_bytes + report.copied_bytes >= 24 * 4096


class Ringing(Numbered):
    def __getstate__(self):
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize("kind", [RuntimeError, TypeError, ValueError])
def test_handlers_exception_while_the_dataset_is_pickled_is_not_reworded(kind):
    def handler(*_):
        raise kind("time is up")

    def job():
        signal.signal(signal.SIGUSR1, handler)
        with pytest.raises(kind) as raised:
            iter(loader(Ringing(4), multiprocessing_context="spawn"))
        assert raised.value.args == ("time is up",) and "shmpool" not in str(vars(raised.value))

    in_fork(job)
