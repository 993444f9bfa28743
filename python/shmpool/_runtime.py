"""This process's state: its choice of strategy, its settings, its pools and its role."""

import collections
import contextlib
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from . import _config, _core, _directories, _errors, _log
from ._config import Settings

T = TypeVar("T")

STRATEGY = "shmpool"
IDLE_SECONDS = 30.0  # after which a pool gives back unused memory above its size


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
        self.originals: dict[str, Any] = {}  # what each applied patch replaced
        self.patched_groups: dict[str, bool] = {}  # and whether each has fitted
        self.patched_iterators: set[type] = set()
        self.batch_pool: _core.Pool | None = None
        self.batch_directory: str | None = None
        self.sharing_pool: _core.Pool | None = None
        self.in_worker = False  # or in a process forked from one
        self.torch_fits: bool | None = None  # None until torch is imported
        self.inherited_slots: list[object] = []
        # Set by the top layer, and called when the choice has changed or a pool has been attached.
        self.on_change: Callable[[], None] = lambda: None
        self._held: dict[Callable[[], bool], _core.Block] = {}
        self.releasers: list[Callable[[], None]] = []  # each lets go of such blocks of its own
        self._release_due = 0.0
        self._headrooms: dict[bool, _core.Headroom] = {}
        self._begin_process()
        os.register_at_fork(after_in_child=self._begin_process)

    def _begin_process(self) -> None:
        self.worker: WorkerRole | None = None
        self.warned: set[str] = set()
        self._made_batch_pool = self.made_sharing_pool = False
        self._parts: dict[Callable[[], Any], Any] = {}
        self._lock = threading.RLock()

    def part(self, make: Callable[[], T]) -> T:
        """The state of a higher layer, which is made on first use in each process."""
        found = self._parts.get(make)
        return cast(T, self._parts.setdefault(make, make()) if found is None else found)

    def settings(self) -> Settings:
        """Raises ValueError if a variable is malformed."""
        if self.choice.settings is None:
            _config.switch("SHMPOOL")
        return self.choice.settings or _config.resolve()

    def wants_log(self) -> bool:
        """A malformed variable counts as off here. The first loader reports it."""
        settings = self.choice.settings
        return _config.is_switched_on("SHMPOOL_LOG") if settings is None else settings.log

    def headroom(self) -> _core.Headroom:
        settings = self.choice.settings
        check = not _config.is_switched_off("SHMPOOL_MEMORY_CHECK")
        check = check and (settings is None or settings.memory_check)
        if check not in self._headrooms:
            self._headrooms[check] = _core.Headroom(check=check)
        return self._headrooms[check]

    def warn_once(self, topic: str, words: Callable[[], str]) -> None:
        settings = self.choice.settings
        if topic not in self.warned and (settings is None or settings.diagnose):
            self.warned.add(topic)
            _log.logger.warning("shmpool: %s", words())

    def moves_storages(self) -> bool:
        """Whether a private storage can move into the pool while its tensors stay as they are."""
        return self.choice.moves_tensors and hasattr(
            sys.modules["torch"].UntypedStorage, "_swap_data_ptr_"
        )

    def hold_until(self, is_over: Callable[[], bool], block: _core.Block) -> None:
        """For a block that something can still read, which gives no sign when it goes."""
        self.release_what_is_over(if_due=True)
        self._held[is_over] = block

    def release_what_is_over(self, if_due: bool = False) -> None:
        """With `if_due`, all such calls together take at most a twentieth of the time."""
        began = time.monotonic()
        if if_due and began < self._release_due:
            return
        for release in self.releasers:
            release()
        for is_over in list(self._held):
            if is_over():
                self._held.pop(is_over, None)
        self._release_due = began + 20 * (time.monotonic() - began)

    def forget_closed_pools(self) -> None:
        """A process that has closed all its descriptors starts afresh. Its tensors stay valid."""
        if self.batch_pool is not None and not self.batch_pool.is_open():
            self.batch_pool = None
        if self.sharing_pool is not None and not self.sharing_pool.is_open():
            self.sharing_pool = None

    def configure(self, settings: Settings) -> _core.Pool:
        """Resize the batch pool, or create one if there is none in that directory."""
        self.forget_closed_pools()
        sizes = _core.Sizes(settings.size, settings.max_size, settings.size_is_default)
        with self._lock:
            try:
                if self.batch_pool is not None and settings.directory == self.batch_directory:
                    self.batch_pool.resize(sizes)
                    return self.batch_pool
                return self._create_batch_pool(settings, sizes)
            except _core.Shortage as shortage:
                action = "reserve {} for its size setting (SHMPOOL_SIZE), which you can lower"
                raise self.no_room(
                    shortage, action, settings.size, settings.directory
                ) from shortage

    def _create_batch_pool(self, settings: Settings, sizes: _core.Sizes) -> _core.Pool:
        directory = settings.directory
        if directory is not None and (warning := _directories.check(directory)):
            _log.logger.warning("%s", warning)
        place = None if directory is None else os.fsencode(directory)
        pool = self.batch_pool = _core.Pool.create(
            self.headroom(), sizes, True, place, IDLE_SECONDS
        )
        self.batch_directory, self._made_batch_pool = directory, True
        if settings.log:
            _log.report_pool(pool, settings)
        return pool

    def open_batch_pool(self, settings: Settings) -> _core.Pool:
        self.forget_closed_pools()
        with self._lock:
            return self.batch_pool or self.configure(settings)

    def open_sharing_pool(self) -> _core.Pool | None:
        """None if there can be none, as under a tiny ulimit -f. Torch's own way may still work."""
        if self.sharing_pool is None or not self.sharing_pool.is_open():
            self.forget_closed_pools()
            with self._lock, _errors.ignoring(_core.Shortage, OSError):
                self.sharing_pool = self.sharing_pool or _core.Pool.create(
                    self.headroom(), _core.Sizes(0, None), False, None, IDLE_SECONDS
                )
                self.made_sharing_pool = True
        return self.sharing_pool

    def give_back_free_memory(self) -> None:
        """A parent's batch pool is left alone, since the parent may still want it."""
        self.forget_closed_pools()
        if self.batch_pool is not None and self._made_batch_pool:
            settings = self.choice.settings
            self.batch_pool.resize(_core.Sizes(0, settings.max_size if settings else None))
        if self.sharing_pool is not None:
            self.sharing_pool.trim()

    def become_worker(self, pool: _core.Pool, directory: str | None) -> WorkerRole:
        self.batch_pool, self.batch_directory, self._made_batch_pool = pool, directory, False
        self.worker, self.in_worker = WorkerRole(pool), True
        return self.worker

    @contextlib.contextmanager
    def wording_shortages(self) -> Iterator[None]:
        try:
            yield
        except _core.Shortage as shortage:
            raise self.no_room(shortage, _errors.SHARE, shortage.request) from None

    def no_room(
        self, shortage: _core.Shortage, action: str, size: int, directory: str | None = None
    ) -> _errors.OutOfSharedMemoryError:
        memory = None
        with _errors.ignoring(OSError):
            if shortage.limit == "cgroup":
                memory = self.headroom().cgroup()
            elif shortage.limit == "host":
                memory = self.headroom().host()
        return _errors.no_room(shortage, action, size, directory, memory)


runtime = Runtime()
