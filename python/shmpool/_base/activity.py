"""What a worker is doing, which it notes in the pool's header."""

import enum

# A worker that the loop is waiting for, and the batch. With no batch, it is to start an epoch.
Awaited = tuple[int, int | None]


class Activity(enum.IntEnum):
    STARTING = 0
    IDLE = 1
    DATASET = 2
    COLLATE = 3
    SENDING = 4
    WAITING = 5
