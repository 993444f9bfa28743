"""Importing a module that has a random generator, ahead of the forks that would each import it.

Each of those forks would have seeded a generator of its own. So, until the program itself seeds the
generator or draws from it, every fork still does.
"""

import importlib
import os
import pickle
import sys
from collections.abc import Callable


class Unseeded:
    def __init__(self, state: Callable[[], object], seed: Callable[[], object]) -> None:
        self._state, self._seed = state, seed
        self._first: object = state()
        os.register_at_fork(before=self._look, after_in_child=self._reseed)

    def _look(self) -> None:
        """In the parent, where a thread that has the generator's lock can still release it."""
        if self._first is not None and self._state() != self._first:
            self._first = None

    def _reseed(self) -> None:
        if self._first is not None:
            self._seed()
            self._first = self._state()


def import_numpy_random() -> None:
    """Torch's worker loop imports it, which would take a forked worker longer than the fork."""
    is_new = "numpy.random" not in sys.modules
    # This also waits for a thread that is importing it. A fork would wait for that thread for ever.
    random = importlib.import_module("numpy.random")
    if is_new:
        Unseeded(lambda: pickle.dumps(random.get_state(legacy=False)), random.seed)
