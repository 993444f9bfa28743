"""A buffer is read when pickle would have read it, whatever the user's code does afterwards."""

import collections
import ctypes
import dataclasses
import functools
import pickle
import weakref
from multiprocessing import shared_memory

import numpy as np
import pytest
import torch

import shmpool
from carriers import FORK, receive, running
from full_pools import make_room_for
from support import MIB, items

pytestmark = [
    pytest.mark.usefixtures("pool"),
    pytest.mark.filterwarnings("ignore:This DataLoader"),
    pytest.mark.timeout(60),
]

COUNT = 300_000
M_PERTURB = -6  # has glibc overwrite what is freed
either_view = pytest.mark.parametrize("view", [np.ndarray.view, torch.from_numpy])


def numbers(start=0):
    return np.arange(start, start + COUNT, dtype=np.int32)


def from_the_dataset(make):
    [made] = items(lambda _: make())
    return made


def from_the_collate(make):
    [made] = items(int, collate_fn=lambda _: make())
    return made


def through_a_pipe(make):
    mine, theirs = FORK.Pipe()
    with running(lambda: (theirs.send(make()), theirs.recv())):
        made = receive(mine)
        mine.send("done")
    return made


every_way = pytest.mark.parametrize("sent", [from_the_dataset, from_the_collate, through_a_pipe])


class Owner:
    def __init__(self, part, free):
        self.part, self.free = part, free

    def __getstate__(self):
        return {"part": self.part, "free": int}

    def __del__(self):
        self.free()


@every_way
@either_view
def test_c_buffer_that_the_batch_frees_arrives_whole(sent, view):
    def make():
        buffer = ctypes.create_string_buffer(numbers().tobytes(), 4 * COUNT)
        spoil = functools.partial(ctypes.memset, buffer, 255, 4 * COUNT)
        return Owner(view(np.frombuffer(buffer, np.int32)), spoil)

    assert np.array_equal(sent(make).part, numbers())


@every_way
def test_shared_memory_that_the_batch_unmaps_arrives_whole(sent):
    def make():
        memory = shared_memory.SharedMemory(create=True, size=4 * COUNT)
        memory.unlink()
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory.buf))
        array = np.ctypeslib.as_array((ctypes.c_int32 * COUNT).from_address(address))
        array[:] = numbers()
        return Owner(array, memory.close)

    assert np.array_equal(sent(make).part, numbers())


@either_view
@pytest.mark.parametrize("by", ["__del__", "weakref"])
def test_collates_array_that_a_finalizer_rewrites_arrives_as_it_was(view, by):
    def make():
        array = numbers()
        part, spoil = view(array[:]), functools.partial(array.fill, -1)
        if by == "__del__":
            return Owner(part, spoil)
        weakref.finalize(part, spoil)
        return {"part": part}

    made = from_the_collate(make)
    assert np.array_equal(made.part if by == "__del__" else made["part"], numbers())


@every_way
@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("count", [8000, COUNT])
def test_array_on_a_storage_that_moves_arrives_whole(sent, order, count):
    def make():
        ctypes.CDLL(None).mallopt(M_PERTURB, 0x55)
        x = torch.from_numpy(numbers()[:count]).clone().view(-1, 8)
        return dict(order([("raw", x.numpy()), ("input", x[:-1, 0]), ("target", x[1:, 0])]))

    if sent is through_a_pipe and order is reversed and torch.__version__ < "2.12":
        pytest.skip("torch's own move frees the bytes under the array, as on stock")
    made, rows = sent(make), numbers()[:count].reshape(-1, 8)
    assert np.array_equal(made["raw"], rows) and np.array_equal(made["input"], rows[:-1, 0])
    made["input"][1] = -1
    assert made["target"][0] == -1 and np.array_equal(made["raw"], rows)


class Refilling:
    def __init__(self, scratch, start, view):
        self.scratch, self.start, self.view = scratch, start, view

    def fill(self, start):
        self.scratch[:] = numbers(start)
        return self.view(self.scratch)

    def __reduce__(self):
        return list, ([self.fill(self.start)],)


class Generating(Refilling):
    def __reduce__(self):
        return list, (), None, map(self.fill, range(4))


def refilling(view):
    scratch = numbers()
    return [Refilling(scratch, start, view) for start in range(4)]


@every_way
@either_view
def test_reducers_that_fill_one_scratch_array_each_arrive_with_their_own_values(sent, view):
    made = sent(lambda: refilling(view))
    assert [np.array_equal(part, numbers(n)) for n, [part] in enumerate(made)] == [True] * 4


@every_way
def test_reducers_iterator_that_fills_a_scratch_array_gives_what_pickle_gives(sent):
    expected = pickle.loads(pickle.dumps(Generating(numbers(), 0, np.ndarray.view)))
    made = sent(lambda: Generating(numbers(), 0, np.ndarray.view))
    assert len({int(part[0]) for part in made}) > 1 and np.array_equal(made, expected)


def test_early_copies_that_find_no_room_still_arrive():
    make_room_for(3, 5 * MIB)
    batches = items(lambda _: refilling(np.ndarray.view), 12, num_workers=3, timeout=0)
    firsts = [[int(part[0]) + int(part[-1]) - COUNT + 1 for [part] in made] for made in batches]
    assert firsts == [[0, 2, 4, 6]] * 12


@every_way
def test_views_on_both_sides_of_a_reducer_still_alias(sent):
    def make():
        whole = torch.from_numpy(numbers())
        return whole[:-1], Refilling(numbers(), 0, np.asarray), whole[1:]

    first, _, second = sent(make)
    first[1] = -1
    assert second[0] == -1 and np.array_equal(second[1:], numbers()[2:])


def test_array_and_tensor_on_one_loan_arrive_apart():
    def make():
        array = numbers()
        return array, torch.from_numpy(array)

    array, tensor = from_the_collate(make)
    tensor += 1
    assert np.array_equal(array, numbers()) and np.array_equal(tensor, numbers(1))


class Offering:
    def __reduce__(self):
        return memory_of, (pickle.PickleBuffer(np.asfortranarray(numbers().reshape(-1, 8))),)


def memory_of(buffer):
    return bytes(buffer)


@every_way
def test_fortran_ordered_buffer_arrives_in_memory_order(sent):
    assert sent(Offering) == numbers().reshape(-1, 8).tobytes("F")


@dataclasses.dataclass
class Plain:
    data: object


Named = collections.namedtuple("Named", "data")


class Stateful(Plain):
    def __getstate__(self):
        return vars(self)


@pytest.mark.parametrize(
    ("kind", "make"), [(Plain, numbers), (Named, numbers), (Stateful, lambda: torch.ones(COUNT))]
)
def test_what_no_reducer_can_change_unseen_is_still_sent_uncopied(kind, make):
    batches = items(int, collate_fn=lambda _: kind(make()))
    [made] = batches
    assert np.array_equal(made.data, make())
    assert shmpool.epoch_report(batches).uncopied_bytes == made.data.nbytes
