"""Giving the global random generators the same start in every run."""

import functools
import os
import random
from multiprocessing import spawn
from typing import Any

import numpy as np
import torch


def install() -> None:
    _seed_all()
    os.register_at_fork(after_in_child=lambda: random.seed(0))  # Python has just seeded it anew
    original = spawn.prepare

    @functools.wraps(original)
    def prepare(data: Any) -> None:
        """A fork server's child may find torch imported, and must start as if it had not."""
        _seed_all()
        original(data)

    spawn.prepare = prepare


def _seed_all() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
