"""Giving the global random generators the same start in every run."""

import builtins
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

    def prepare(data: Any) -> None:
        """A fork server's child may have torch already, and is seeded where it would import it."""
        stock_import, is_seeded = builtins.__import__, False

        def seed_and_import(name: str, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_seeded
            if not is_seeded and name.partition(".")[0] in ("torch", "torchvision", "torchdata"):
                is_seeded = True
                _seed_all()
            return stock_import(name, *args, **kwargs)

        builtins.__import__ = seed_and_import
        original(data)  # it runs the script's top level
        seed_and_import("torch")

    spawn.prepare = prepare


def _seed_all() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
