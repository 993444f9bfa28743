"""This process's state: its choice of strategy, its settings, its pools and its role."""

import collections
import dataclasses
import os
import sys
import threading
from collections.abc import Callable

from . import _core, cgroups, config, log
from .config import Settings

STRATEGY = "shmpool"


@dataclasses.dataclass
class Choice:
    """What the program has asked for. Children inherit it."""

    on: bool = False
    by_variable: bool = False  # then selecting another strategy leaves batches in the pool
    with_queues: bool = False
    strategy: str | None = None  # what torch is to report; None if the pool has never been on
    previous: str = "file_descriptor"
    settings: Settings | None = None  # None until the variables have been read

    @property
    def queues(self) -> bool:
        """Whether the pool serves pipes and queues."""
        return self.on and self.with_queues

    @property
    def moves_tensors(self) -> bool:
        """Whether a private tensor moves into the pool when it is shared."""
        return self.on and self.with_queues and self.strategy == STRATEGY


@dataclasses.dataclass
class WorkerRole:
    pool: _core.Pool
    # Only the last few, so that one outsize batch does not end prefetching for good.
    sizes: collections.deque[int] = dataclasses.field(
        default_factory=lambda: collections.deque([0], maxlen=8)
    )

    def spare(self, size: int = 0) -> int:
        """What a prefetched batch leaves free: room for the trainer's batch, and for its next."""
        return min(2 * max(size, *self.sizes), 1 << 62)


class Runtime:
    def __init__(self) -> None:
        self.choice = Choice()
        self.batch_pool: _core.Pool | None = None
        self.batch_directory: str | None = None
        self.sharing_pool: _core.Pool | None = None
        self.in_worker = False  # or in a process forked from one
        self.modules_before = frozenset(sys.modules)  # those that were not imported for shmpool
        self.torch_fits: bool | None = None  # None until torch is imported
        self.torch_moves_in_place = False  # it does from release 2.12 on
        self.inherited_slots: list[object] = []
        # Set by the top layer, and called when the choice has changed or a pool has been attached.
        self.on_change: Callable[[], None] = lambda: None
        self.release_due = 0.0  # when kept blocks are next looked at
        self._headrooms: dict[bool, _core.Headroom] = {}
        self._begin_process()
        os.register_at_fork(after_in_child=self._begin_process)

    def _begin_process(self) -> None:
        self.worker: WorkerRole | None = None
        self.warned: set[str] = set()
        self.made_batch_pool = False
        self.lock = threading.RLock()

    def settings(self) -> Settings:
        """Raises ValueError if a variable is malformed."""
        if self.choice.settings is None:
            config.switch("SHMPOOL")
        return self.choice.settings or config.resolve()

    def wants_log(self) -> bool:
        """A malformed variable counts as off here. The first loader reports it."""
        settings = self.choice.settings
        return config.is_switched_on("SHMPOOL_LOG") if settings is None else settings.log

    def headroom(self) -> _core.Headroom:
        settings = self.choice.settings
        check = not config.is_switched_off("SHMPOOL_MEMORY_CHECK")
        check = check and (settings is None or settings.memory_check)
        if check not in self._headrooms:
            self._headrooms[check] = cgroups.headroom(check=check)
        return self._headrooms[check]

    def warn_once(self, topic: str, words: Callable[[], str]) -> None:
        settings = self.choice.settings
        if topic not in self.warned and (settings is None or settings.diagnose):
            self.warned.add(topic)
            log.logger.warning("shmpool: %s", words())

    def moves_storages(self) -> bool:
        """Whether a private storage can move into the pool while its tensors stay as they are."""
        return self.choice.moves_tensors and self.torch_moves_in_place

    def become_worker(self, pool: _core.Pool, directory: str | None) -> WorkerRole:
        self.batch_pool, self.batch_directory, self.made_batch_pool = pool, directory, False
        self.worker, self.in_worker = WorkerRole(pool), True
        return self.worker


runtime = Runtime()
