"""What works without shmpool gives the same answer with it."""

import importlib
import os
import select
import selectors
import sys
import threading

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.multiprocessing import get_sharing_strategy, set_sharing_strategy
from torch.utils.data import _utils

import shmpool
from forked import FORK, Warnings, in_fork
from support import MIB, Numbered, check_epoch, items, loader, pattern, python

pytestmark = pytest.mark.usefixtures("pool")


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise AssertionError("a question ran an operator")


WITHOUT_BYTES = {
    "wrapper": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (4,)),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged),
    "functional": lambda: torch._to_functional_tensor(torch.ones(4)),
    "fake": lambda: FakeTensorMode().from_tensor(torch.ones(4)),
    "meta": lambda: torch.ones(4, device="meta"),
}


@pytest.mark.parametrize(
    "kind",
    [
        "wrapper",
        "functional",
        "meta",
        *[pytest.param(kind, marks=pytest.mark.long) for kind in ("jagged", "fake")],
    ],
)
def test_tensor_without_bytes_of_its_own_is_not_shared(kind):
    def ask(_):
        return WITHOUT_BYTES[kind]().is_shared()

    assert [ask(0), *items(ask)] == [False, False]


def test_asking_whether_a_tensor_is_shared_does_not_end_copy_on_write():
    def ask(_):
        original = pattern(1, 4 * MIB)
        clone = original._lazy_clone()
        answers = [clone.is_shared(), original.untyped_storage().is_shared()]
        return answers, [torch._C._is_cow_tensor(each) for each in (original, clone)]

    assert [ask(0), *items(ask)] == [([False, False], [True, True])] * 2


def test_copy_on_write_tensors_from_a_collate_arrive_apart():
    def collate(index):
        original = pattern(index, 4 * MIB)
        return original, original._lazy_clone()

    for index, (original, clone) in enumerate(items(int, 3, collate_fn=collate)):
        clone += 1
        assert torch.equal(original, pattern(index, 4 * MIB))
        assert torch.equal(clone, pattern(index + 1, 4 * MIB))


def test_reloading_the_package_changes_nothing():
    def job():
        batches = iter(loader(Numbered(20)))
        first, error = next(batches), shmpool.OutOfSharedMemoryError
        importlib.reload(shmpool)
        importlib.reload(shmpool)
        check_epoch([first, *batches], 20)
        assert shmpool.OutOfSharedMemoryError is error and shmpool.stats().allocations == 20
        for strategy, allocations in [("file_descriptor", 20), ("shmpool", 24)]:
            set_sharing_strategy(strategy)
            importlib.reload(shmpool)
            check_epoch(loader(Numbered(4)), 4)
            assert (get_sharing_strategy(), shmpool.stats().allocations) == (strategy, allocations)

    in_fork(job)


@pytest.mark.parametrize("place", ["dataset", "collate_fn", "worker_init_fn"])
@pytest.mark.parametrize("length", [pytest.param(10_000, marks=pytest.mark.long), 1_000_000])
def test_long_traceback_arrives_whole_even_if_the_pool_could_not_hold_it(place, length):
    texts = [f"{name} {letter * length} end" for name, letter in zip("ABC", "aé☃", strict=True)]

    def fail(_):
        error = ValueError(texts[2])
        error.__cause__ = OSError(texts[1])
        error.__cause__.__cause__ = LookupError(texts[0])
        raise error

    shmpool.enable(max_size="1MiB")
    with pytest.raises(ValueError) as caught:
        list(items(fail) if place == "dataset" else items(int, **{place: fail}))
    assert [text in str(caught.value) for text in texts] == [True] * 3
    assert str(caught.value).count("was the direct cause") == 2


def describe(empty, size, options):
    try:
        tensor = empty(*size, **options)
    except Exception as error:
        return type(error).__name__
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return str(
        (tensor.device, tensor.layout, tensor.dtype, tensor.shape, strides, tensor.requires_grad)
    )


@pytest.mark.parametrize("default_device", ["cpu", "meta"])
def test_empty_in_a_worker_takes_its_options_as_torch_does(default_device):
    calls = [
        ((4,), {"device": 0}),
        ((4,), {"device": None}),
        ((4,), {"device": "meta"}),
        ((4,), {"device": "cpu"}),
        ((4,), {"device": ""}),
        ((4,), {"pin_memory": True}),
        ((4, 4), {"layout": torch.sparse_coo}),
        ((2, 3, 4, 5), {"memory_format": torch.channels_last}),
        (([2, 3],), {"dtype": torch.bfloat16, "requires_grad": True}),
        ((), {"size": (2, 3)}),
        ((4,), {"out": torch.ones(4)}),
        ((-1,), {}),
        ((4,), {"colour": "red"}),
    ]

    def both(index):
        with torch.device(default_device):
            return [describe(empty, *calls[index]) for empty in (shmpool.empty, torch.empty)]

    results = zip(calls, items(both, len(calls)), strict=True)
    assert [(call, ours, torchs) for call, (ours, torchs) in results if ours != torchs] == []


def test_loader_works_once_eventlet_has_removed_poll():
    def job():
        del select.poll, select.epoll, selectors.PollSelector, selectors.EpollSelector
        selectors.DefaultSelector = selectors.SelectSelector
        check_epoch(loader(Numbered(8)), 8)
        for index, array in enumerate(items(lambda index: np.full(MIB, index), 3)):
            assert (array == index).all()
        with pytest.raises(RuntimeError, match=r"(?s)^DataLoader worker \(pid.*status 3"):
            list(items(lambda _: os._exit(3)))

    in_fork(job)


@pytest.mark.long
def test_loader_works_if_eventlet_removed_poll_before_any_import():
    code = (
        "import select; del select.poll, select.epoll; import shmpool, support; shmpool.enable();"
        " support.check_epoch(support.loader(support.Numbered(8)), 8);"
        " print(shmpool.stats().allocations)"
    )
    assert python("-c", code, timeout=60) == ("8\n", "")


def test_worker_thread_that_waits_for_the_loaders_end_is_woken():
    woken = FORK.Event()

    def wait_for_the_end(_):
        frame = sys._getframe()
        while "done_event" not in frame.f_locals:
            frame = frame.f_back
        event = frame.f_locals["done_event"]
        assert not event.wait(0.01)
        threading.Thread(target=lambda: event.wait() and woken.set(), daemon=True).start()

    batches = iter(items(int, 10, worker_init_fn=wait_for_the_end))
    assert next(batches) == 0 and not woken.is_set()
    batches._workers_done_event.set()
    assert woken.wait(10)


def test_loader_with_an_unknown_worker_function_works_and_gets_one_warning(monkeypatch):
    stock = _utils.worker._worker_loop

    def another_loop(*arguments):
        stock(*arguments)

    monkeypatch.setattr(_utils.worker, "_worker_loop", another_loop)
    batches = loader(Numbered(8), multiprocessing_context="fork")
    with Warnings() as warnings:
        check_epoch(batches, 8)
        check_epoch(batches, 8)
    assert len(warnings.containing("does not recognise")) == len(warnings.messages) == 1


def test_known_loader_and_plain_process_get_no_warning():
    with Warnings() as warnings:
        check_epoch(loader(Numbered(8)), 8)
        process = FORK.Process(target=int, daemon=True)
        process.start()
        process.join()
    assert warnings.messages == []
