"""A record of several packets arrives whole, wherever the trainer is interrupted."""

import itertools
import os
import sys

from shmpool._loader import protocol


class Interrupter:
    """Raises after the reader's nth call into C, which is where a signal's handler would run."""

    def __init__(self, calls):
        self.calls = calls

    def __call__(self, frame, event, _function):
        if event == "c_return" and frame.f_code.co_filename == protocol.__file__:
            self.calls -= 1
            if self.calls == 0:
                raise KeyboardInterrupt


def read_all(reader):
    read = []
    while True:
        try:
            if reader.is_empty():
                return read
            if (found := reader.peek(0)) is not None:
                read.append(found)
                reader.pop()
        except KeyboardInterrupt:
            pass


def test_long_records_arrive_whole_after_an_interrupt_at_any_call():
    sent = [(worker, protocol.Failed(0, os.urandom(70_000), 0)) for worker in (0, 0, 1)]
    for calls in itertools.count(1):
        reader, interrupter = protocol.Reader(), Interrupter(calls)
        for worker, record in sent:
            protocol.write(reader.writer, worker, record, give_up=lambda: True)
        sys.setprofile(interrupter)
        try:
            read = read_all(reader)
        finally:
            sys.setprofile(None)
        # A record that was looked at but not yet popped is offered again.
        assert [each for each, _ in itertools.groupby(read)] == sent
        if interrupter.calls > 0:
            break
    assert calls > 9  # the number of packets
