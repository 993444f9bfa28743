"""Random programs give the same results with the pool as on stock torch."""

import concurrent.futures

import pytest

from support import HELPERS, python

PROGRAMS = HELPERS / "programs/random_programs.py"


@pytest.mark.parametrize(
    ("first", "count"),
    [(0, 30), *(pytest.param(n, 100, marks=pytest.mark.long) for n in range(100, 1100, 100))],
)
def test_receiver_sees_what_it_sees_on_stock(first, count):
    def lines(switch):
        out, err = python(PROGRAMS, first, first + count - 1, env={"SHMPOOL": switch})
        assert err == ""
        return out.splitlines()

    with concurrent.futures.ThreadPoolExecutor() as threads:
        stock, pooled = threads.map(lines, "01")
    assert len({line.split()[0] for line in stock}) == count
    assert [pair for pair in zip(stock, pooled, strict=True) if pair[0] != pair[1]][:5] == []
