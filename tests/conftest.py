import collections
import gc
import multiprocessing
import os

import pytest

# Idle OpenMP and BLAS threads spin, which slows every other test. Tests about them ask for more.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
pytest.register_assert_rewrite("support")
# Pytest comes before torch, so shmpool preloads nothing, and every child would import these itself.
multiprocessing.set_forkserver_preload(
    ["torch", "numpy.random", "pytest", "shmpool._loader.takeover", "shmpool._watching.trainer"]
)

import shmpool  # noqa: E402
from shmpool._base.runtime import runtime  # noqa: E402
from shmpool._diagnostics.failures import memory_warnings  # noqa: E402

gc.freeze()  # or every collection walks all of torch


def pytest_addoption(parser):
    parser.addoption(
        "--one-in",
        type=int,
        default=1,
        metavar="N",
        help="run only every Nth test of each integration file, beginning with its first",
    )


@pytest.hookimpl(trylast=True)  # after the long tests have been left out
def pytest_collection_modifyitems(config, items):
    seen, kept, dropped = collections.Counter(), [], []
    for item in items:
        is_sampled = item.path.parent.parent.name == "integration"
        is_dropped = is_sampled and seen[item.path] % config.getoption("one_in")
        (dropped if is_dropped else kept).append(item)
        seen[item.path] += 1
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.fixture
def no_pool_yet():
    """Start with no batch pool, and leave none behind."""
    yield
    shmpool.disable()
    runtime.batch_pool = runtime.choice.settings = None
    runtime.warned.clear()
    gc.collect()


@pytest.fixture
def pool(no_pool_yet):
    shmpool.enable(size="4MiB")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A made-up /proc and /sys that shmpool reads in place of the real ones."""
    from machines import Machine

    made = Machine(tmp_path)
    monkeypatch.setattr(runtime, "headroom", made.memory)
    monkeypatch.setattr(runtime, "sharing_pool", None)  # a pool keeps the figures it was made with
    # A process also remembers how its headroom has gone, which was that of another machine.
    memory_warnings._course_of.cache_clear()
    yield made
    memory_warnings._course_of.cache_clear()
