"""Generated datasets look the same in a worker that is not a fork, with the pool and without."""

import pytest

import shmpool
from datasets_in_workers import KINDS, reports, table

LONG = pytest.mark.long

pytestmark = pytest.mark.usefixtures("no_pool_yet")


def compare(seeds, folder, method, kinds=KINDS, **options):
    stock = reports(seeds, folder / "stock", method, kinds, **options)
    shmpool.enable(size="4MiB")
    pooled = reports(seeds, folder / "pooled", method, kinds, **options)
    for seed in seeds:
        assert pooled[seed] == stock[seed], f"seed {seed}"


@pytest.mark.parametrize(
    ("method", "first"),
    [
        ("forkserver", 0),
        *(pytest.param("forkserver", first, marks=LONG) for first in range(200, 6000, 200)),
        *(pytest.param("spawn", first, marks=LONG) for first in range(6000, 6600, 200)),
    ],
)
def test_workers_see_what_they_see_on_stock(method, first, tmp_path):
    compare(range(first, first + (200 if first else 40)), tmp_path, method)


@LONG
def test_workers_see_the_same_frames_and_tables(tmp_path):
    pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    compare(range(60), tmp_path, "forkserver", [table])
