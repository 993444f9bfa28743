"""A queue or a pipe runs the program's own code on stock's thread, and as often as stock does."""

import collections
import copyreg
import dataclasses
import gc
import multiprocessing.queues
import pickle
import queue as threads_queue
import signal
import sys
import threading
import time
import types

import numpy as np
import pandas as pd
import pytest
import torch

import shmpool
from carriers import (
    FORK,
    PATIENCE,
    channel,
    holds,
    memory_short,
    moves_in_place,
    receive,
    running,
    send,
    too_large,
)
from forked import in_fork
from support import MIB, items, pattern, python

pytestmark = [pytest.mark.usefixtures("pool"), pytest.mark.timeout(120)]
THREADS = []


class Reporting(multiprocessing.queues.Queue):
    def __init__(self):
        super().__init__(ctx=FORK)
        self.errors = threads_queue.Queue()

    def _on_queue_feeder_error(self, error, item):
        self.errors.put((error, item))


class Guarded:
    def __init__(self, lock, value):
        self.lock, self.value = lock, value

    def __getstate__(self):
        with self.lock:
            THREADS.append(threading.current_thread().name)
            return {"value": self.value}


@pytest.mark.parametrize("lock", [threading.Lock, threading.RLock])
def test_object_may_put_itself_under_the_lock_that_its_pickling_takes(lock):
    def job():
        THREADS.clear()
        queue, good, bad = Reporting(), Guarded(lock(), pattern(1)), Guarded(lock(), lambda: 0)
        with good.lock, bad.lock:
            queue.put(bad)
            queue.put(good)
        assert holds(receive(queue).value, 1) and queue.errors.get_nowait()[1] is bad
        assert THREADS == ["QueueFeederThread"] * 2

    in_fork(job, seconds=15)


def noting(result):
    def hook(*_):
        THREADS.append(threading.current_thread().name)
        return result

    return hook


class Changed:
    pass


class Noting(list):
    __iter__ = noting(iter(()))


class Looking:
    def __getattr__(self, name):
        noting(None)()
        raise AttributeError(name)


@dataclasses.dataclass(slots=True)
class Slotted:
    part: object


def hide_in_an_array(item):
    array = np.empty(1, object)
    array[0] = item
    return array


HIDING_PLACES = {
    "key": lambda item: {item: 1},
    "set": lambda item: frozenset([item]),
    "slot": Slotted,
    "deque": lambda item: collections.deque([item]),
    "namespace": lambda item: types.SimpleNamespace(part=item),
    "exception": ValueError,
    "object array": hide_in_an_array,
    "dtype": lambda item: np.zeros(1, np.dtype(float, metadata={"part": item})),
    "frame": lambda item: pd.DataFrame({"number": [1.5], "part": [item]}),
    "method": lambda item: item.__sizeof__,
    "list subclass": lambda _: Noting(),
    "__getattr__": lambda _: Looking(),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_hook_runs_on_the_feeder_wherever_it_is_in_the_item(place):
    queue, item = FORK.Queue(), [HIDING_PLACES[place](Guarded(threading.Lock(), 1))]
    THREADS.clear()
    pickle.dumps(item)
    count = len(THREADS)
    THREADS.clear()
    queue.put(item)
    assert queue._reader.poll(PATIENCE) and ["QueueFeederThread"] * count == THREADS


@pytest.mark.parametrize("change", ["method", "copyreg"])
def test_hook_that_a_class_gets_later_runs_on_the_feeder(change, monkeypatch):
    queue = FORK.Queue()
    queue.put(Changed())
    assert type(receive(queue)) is Changed
    THREADS.clear()
    if change == "method":
        monkeypatch.setattr(Changed, "__reduce__", noting((int, ())))
    else:
        monkeypatch.setitem(copyreg.dispatch_table, Changed, noting((int, ())))
    queue.put(Changed())
    assert receive(queue) == 0 and THREADS == ["QueueFeederThread"]


def test_mode_of_the_callers_thread_sees_nothing_of_a_put():
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **options or {})

    seen, queue, tensor = [], FORK.Queue(), pattern(1)
    with Mode():
        queue.put(tensor)
    assert seen == [] and holds(receive(queue), 1)


class Node:
    def __init__(self, parent):
        self.parent = parent


def test_deep_item_is_put_from_a_deep_stack():
    def search(depth, node):
        return search(depth - 1, Node(node)) if depth else queue.put(node)

    def job():
        thread = threading.Thread(target=search, args=(260, None))  # it has a stack of its own
        thread.start()
        node, length = receive(queue), 0
        while node is not None:
            node, length = node.parent, length + 1
        assert length == 260

    queue = FORK.Queue()
    assert in_fork(job) == ""


def test_shortage_on_the_feeder_is_raised_by_get_in_the_items_place(machine):
    queue = FORK.Queue(2)
    with memory_short(machine):
        queue.put(Guarded(threading.Lock(), too_large()))
        queue.put("next")
        with pytest.raises(shmpool.OutOfSharedMemoryError):
            receive(queue)
    assert receive(queue) == "next" and queue.qsize() == 0


@moves_in_place
def test_feeder_waits_for_the_room_that_unread_items_hold_and_pickles_each_once(machine):
    queue, size = FORK.Queue(), len(too_large())
    spare = [torch.empty(size, dtype=torch.uint8).share_memory_() for _ in range(3)]
    spare.clear()  # the pool now has room for three or four, and cannot grow
    THREADS.clear()
    with memory_short(machine):
        for number in range(10):
            queue.put(Guarded(threading.Lock(), torch.full((size,), number, dtype=torch.uint8)))
        time.sleep(1.5)  # longer than a feeder waits when nothing is unread
        assert len(THREADS) < 10
        assert [int(receive(queue).value[-1]) for _ in range(10)] == list(range(10))
    assert len(THREADS) == 10


class Garbage:
    def __init__(self, queue):
        self.queue, self.cycle = queue, self

    def __del__(self):
        self.queue.put("finalized")


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue"])
def test_finalizers_may_put_on_a_queue_that_carries_arrays(kind):
    def act():
        queue.put("first")  # on stock too, a finalizer must not put while the feeder is started
        for step in range(300):
            gc.set_threshold(1 + step % 40)
            Garbage(queue)
            queue.put([np.full(15_000, step), step][step % 7 == 0])
        gc.collect()

    def job():
        with running(act):
            got = [receive(queue) for _ in range(601)]
        steps = [int(np.max(each)) for each in got if not isinstance(each, str)]
        assert steps == list(range(300))

    queue = getattr(FORK, kind)()
    assert in_fork(job, seconds=60) == ""


def test_signal_handler_may_put_at_any_call_of_a_simple_queues_put():
    def ring(frame, event, _):
        if event == "call" and len(handled) < 60:
            handled.append(None)
            signal.raise_signal(signal.SIGUSR1)

    def job():
        signal.signal(signal.SIGUSR1, lambda *_: queue.put("handled"))
        sys.setprofile(ring)
        queue.put(np.ones(15_000))
        sys.setprofile(None)
        got = [receive(queue) for _ in range(len(handled) + 1)]
        assert [each.sum() for each in got if not isinstance(each, str)] == [15_000]
        assert queue.empty() and len(handled) > 5

    queue, handled = FORK.SimpleQueue(), []
    assert in_fork(job, seconds=15) == ""


def test_reducer_that_is_set_after_importing_torch_is_used():
    code = """if True:
        import multiprocessing, pickle, torch
        from multiprocessing import reduction
        class Pickler(reduction.ForkingPickler):
            @classmethod
            def dumps(cls, item, protocol=None):
                return pickle.dumps(item() if callable(item) else item)
        class Reducer(reduction.AbstractReducer):
            ForkingPickler = Pickler
        multiprocessing.get_context().reducer = Reducer()
        for queue in multiprocessing.SimpleQueue(), multiprocessing.Queue():
            queue.put(lambda: 7)
            print(queue.get())
    """
    for switch in "01":
        assert python("-c", code, env={"SHMPOOL": switch}, timeout=30) == ("7\n7\n", "")


@pytest.mark.parametrize("size", [100, 2 * MIB])
def test_no_other_thread_changes_an_item_while_its_arrays_are_pickled(size):
    def job():
        def append():
            while True:
                frames.append(frame[::1])
                frames.append(frame[::2])

        frame = np.ones(size, np.uint8)
        frames = collections.deque([frame], 8)
        reader, writer = FORK.Pipe()
        with running(lambda: [reader.recv() for _ in range(20)]):
            sys.setswitchinterval(1e-6)
            threading.Thread(target=append, daemon=True).start()
            for _ in range(20):
                writer.send([frame.dtype, frames])  # on stock too, the first dtype runs Python

    in_fork(job)


class Delegating:
    def __init__(self, array):
        self.array = array

    def __reduce_ex__(self, protocol):
        return self.array.__reduce_ex__(protocol)


class Offering:
    def __reduce_ex__(self, protocol):
        return type, (pickle.PickleBuffer(bytes(MIB)) if protocol >= 5 else bytes(MIB),)


@pytest.mark.parametrize("kind", ["Pipe", "Queue", "loader"])
@pytest.mark.parametrize("count", [4, MIB])
def test_objects_own_reducer_gets_stocks_protocol_and_stocks_buffers(kind, count):
    def forms(item):
        *arrays, kind_of_buffer = item
        return [(each.dtype, each.flags.writeable, each.sum()) for each in arrays], kind_of_buffer

    arrays = np.arange(count, dtype=">i4"), np.frombuffer(bytes(range(4)) * count, np.uint8)
    item = [*map(Delegating, arrays), Offering()]
    if kind == "loader":
        [received] = items(lambda _: item)
    else:
        reader, writer = channel(kind)
        send(writer, item)
        received = receive(reader)
    assert forms(received) == forms(pickle.loads(pickle.dumps(item)))


@pytest.mark.parametrize("libraries", ["numpy", "numpy, torch"])
def test_nothing_is_imported_on_a_messages_way(libraries):
    """Another thread may fork meanwhile, and its child would find the import's lock taken."""
    code = f"""if True:
        import multiprocessing, pickle, sys, shmpool, {libraries}
        item = [numpy.ones(1 << 20), numpy.ones((99, 1999))[:, ::2], bytes(1 << 20)]
        pickle.loads(pickle.dumps(item))
        if "torch" in sys.modules:
            item += torch.ones(9), torch.ones(9)[2:], torch.UntypedStorage(9)
        queues = [multiprocessing.Queue(), multiprocessing.SimpleQueue()]
        reader, writer = multiprocessing.Pipe()
        before = set(sys.modules)
        for put, get in [(writer.send, reader.recv), *((each.put, each.get) for each in queues)]:
            put(item)
            get()
        print(sorted(name for name in set(sys.modules) - before if "shmpool" in name))
    """
    assert python("-c", code, env={"SHMPOOL": "1"}) == ("[]\n", "")
