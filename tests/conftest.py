import gc

import pytest

pytest.register_assert_rewrite("support")

import shmpool  # noqa: E402
from shmpool import _pool  # noqa: E402


@pytest.fixture
def no_pool_yet():
    """Start with no pool, and leave none behind."""
    yield
    shmpool.disable()
    _pool.current = None
    gc.collect()


@pytest.fixture
def pool(no_pool_yet):
    shmpool.enable(size="4MiB")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A made-up /proc and /sys that shmpool reads in place of the real ones."""
    from machines import Machine

    made = Machine(tmp_path)
    monkeypatch.setattr(_pool, "memory", made.memory)
    return made
