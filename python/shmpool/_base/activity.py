"""What a worker is doing, which it notes in the pool's header."""

import enum


class Activity(enum.IntEnum):
    STARTING = 0
    IDLE = 1
    DATASET = 2
    COLLATE = 3
    SENDING = 4
    WAITING = 5
