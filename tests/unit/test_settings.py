import math
import re

import numpy as np
import pytest

from shmpool._base import config, log
from support import MIB, ROOT

GIB = 1024 * MIB


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("2g", 2 * GIB),
        ("2G", 2 * GIB),
        (" 2 GB ", 2 * GIB),
        ("1.5GiB", 1536 * MIB),
        (".5 gib", 512 * MIB),
        ("512Mi", 512 * MIB),
        ("512m", 512 * MIB),
        ("64kB", 65536),
        ("1T", 1024 * GIB),
        ("4096", 4096),
        ("4096 B", 4096),
        ("4096 bytes", 4096),
        ("1_000_000", 10**6),
        ("129e6", 129 * 10**6),
        (0, 0),
        (2e9, 2 * 10**9),
        (np.int64(4096), 4096),
    ],
)
def test_sizes_are_read_as_people_type_them(typed, size, monkeypatch):
    assert config.resolve(size=typed).size == size
    monkeypatch.setenv("SHMPOOL_SIZE", f' "{typed}"\r')
    assert config.resolve().size == size


@pytest.mark.parametrize(
    "bad", ["lots", "2 GG", "-1", "1,5g", "g", "", -1, 0.5, True, math.nan, []]
)
@pytest.mark.parametrize("name", ["size", "max_size"])
def test_bad_size_names_the_argument_its_value_and_the_forms(name, bad):
    with pytest.raises(ValueError, match=f" {name}={re.escape(repr(bad))} .*'1.5GiB'"):
        config.resolve(**{name: bad})


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("SHMPOOL_SIZE", "big", "1.5GiB"),
        ("SHMPOOL_MAX_SIZE", "50%", "1.5GiB"),
        ("SHMPOOL_MAX_SIZE", "0", "leave it unset"),
        ("SHMPOOL_DIR", "/no/such/place", "/dev/shm"),
        ("SHMPOOL_LOG", "loud", "yes"),
        ("SHMPOOL_SHARE", "all", "yes"),
    ],
)
def test_bad_variable_is_named(name, value, advice, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}='{value}'.*{advice}"):
        config.resolve()


def test_arguments_win_over_variables_and_empty_variables_are_unset(monkeypatch, tmp_path):
    monkeypatch.setenv("SHMPOOL_SIZE", "nonsense")
    monkeypatch.setenv("SHMPOOL_MAX_SIZE", "1g")
    monkeypatch.setenv("SHMPOOL_DIR", "")
    monkeypatch.setenv("SHMPOOL_LOG", " Yes ")
    assert config.resolve(size="1m")[:4] == (MIB, GIB, None, True)
    assert config.resolve(1, 2, tmp_path)[:4] == (1, 2, str(tmp_path), True)


def test_default_size_yields_to_max_size_but_a_given_one_does_not():
    assert config.resolve().size == 8 * MIB
    assert config.resolve(max_size="4m").size == 4 * MIB
    with pytest.raises(ValueError, match="size='9m' is more than max_size='8m'"):
        config.resolve("9m", "8m")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("SHMPOOL_MAXSIZE", "Did you mean SHMPOOL_MAX_SIZE?"),
        ("SHMPOOL_DIRECTORY", "Did you mean SHMPOOL_DIR?"),
        ("shmpool_log", "Did you mean SHMPOOL_LOG?"),
        ("SHMPOOL_QUEUE", "Did you mean SHMPOOL_QUEUES?"),
        ("SHMPOOL_XYZ", "The settings are SHMPOOL_SIZE, "),
    ],
)
def test_unknown_variable_is_warned_of_once_with_the_nearest_name(name, words, monkeypatch, caplog):
    monkeypatch.setenv(name, "1")
    monkeypatch.setenv("SHMPOOL_TEST_LIMITER", "true")
    monkeypatch.setattr(log.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(log.logger, "propagate", False)
    assert config.resolve() == config.resolve()
    [warning] = caplog.messages
    assert name in warning and words in warning


def test_list_of_variables_is_that_of_the_reference():
    documented = re.findall(r"\| `(SHMPOOL_\w+)` \|", (ROOT / "docs/reference.md").read_text())
    assert set(documented) == set(config.VARIABLES)
