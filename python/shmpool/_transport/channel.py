"""The path from a loader's workers to its trainer.

A packet socket delivers each record whole or not at all, and needs no lock. So a worker can be
killed at any moment without leaving the trainer, or another worker, waiting on half a message.
"""

import os
import select
import socket

from .._descriptor import Descriptor

MAX_RECORD = 32 << 10


def open_channel() -> tuple[Descriptor, Descriptor]:
    """Return the reading end and the writing end."""
    reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 << 20)  # the kernel may grant less
    reader.setblocking(False)
    writer.setblocking(False)
    return Descriptor(reader.detach()), Descriptor(writer.detach())


def send(writer: Descriptor, record: bytes, patience: float) -> bool:
    """Return False, after up to `patience` seconds, if the channel is full."""
    try:
        os.write(writer.fd, record)
    except BlockingIOError:
        ready(writer.fd, select.POLLOUT, patience)
        return False
    return True


def receive(reader: Descriptor, patience: float) -> bytes | None:
    """Return the next record, or None if none comes in `patience` seconds."""
    return os.read(reader.fd, MAX_RECORD) if ready(reader.fd, select.POLLIN, patience) else None


def ready(fd: int, event: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(fd, event)
    return bool(poll.poll(1000 * seconds))
