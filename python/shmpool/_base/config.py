"""Settings, from arguments and variables."""

import contextlib
import difflib
import functools
import logging
import multiprocessing
import numbers
import os
import re
from typing import NamedTuple

VERSION = "0.3.0"
DEFAULT_SIZE = 8 << 20
VARIABLES = (
    "SHMPOOL_SIZE",
    "SHMPOOL_MAX_SIZE",
    "SHMPOOL_DIR",
    "SHMPOOL_LOG",
    "SHMPOOL_WORKER_CACHE",
    "SHMPOOL_MEMORY_CHECK",
    "SHMPOOL_DIAGNOSE",
    "SHMPOOL_QUEUES",
    "SHMPOOL_TRACE",
    "SHMPOOL_SHARE",
)
_LARGEST_SIZE = 1 << 60
OFF = ("", "0", "false", "no", "off")
_ON = ("1", "true", "yes", "on")
_SIZE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?)\s*(?:([kmgtp])i?)?(?:b|bytes?)?")


class Settings(NamedTuple):
    size: int
    max_size: int | None
    directory: str | None
    log: bool
    worker_cache: int | None
    memory_check: bool
    diagnose: bool
    size_is_default: bool
    queues: bool
    trace: str | None
    share: bool


def resolve(size: object = None, max_size: object = None, directory: object = None) -> Settings:
    """Fill in what the arguments leave open from the variables, then from the defaults."""
    is_first_process = multiprocessing.current_process().name == "MainProcess"
    if is_first_process and not is_switched_off("SHMPOOL_DIAGNOSE"):
        for name in unknown_variables():
            _warn_once_of(name)
    return read(size, max_size, directory)


def read(size: object = None, max_size: object = None, directory: object = None) -> Settings:
    """The same, without a warning."""
    size_name, size = _given("size", size, "SHMPOOL_SIZE")
    max_name, max_size = _given("max_size", max_size, "SHMPOOL_MAX_SIZE")
    most = None if max_size is None else _bytes(max_name, max_size)
    if most == 0:
        raise ValueError(
            f"shmpool: {max_name}={max_size!r} leaves no room for any batch. Give a size such as"
            " '8GiB', or leave it unset to grow as far as the memory limit allows."
        )
    least = min(DEFAULT_SIZE, most or DEFAULT_SIZE) if size is None else _bytes(size_name, size)
    if most is not None and least > most:
        raise ValueError(
            f"shmpool: {size_name}={size!r} is more than {max_name}={max_size!r}."
            " Lower the first or raise the second."
        )
    cache = variable("SHMPOOL_WORKER_CACHE")
    if cache.lower() in OFF[1:]:
        cache = "0"
    return Settings(
        size=least,
        max_size=most,
        directory=_directory(*_given("directory", directory, "SHMPOOL_DIR")),
        log=switch("SHMPOOL_LOG"),
        worker_cache=_bytes("SHMPOOL_WORKER_CACHE", cache) if cache else None,
        memory_check=switch("SHMPOOL_MEMORY_CHECK", default=True),
        diagnose=switch("SHMPOOL_DIAGNOSE", default=True),
        size_is_default=size is None,
        queues=switch("SHMPOOL_QUEUES", default=True),
        trace=trace_path(),
        share=switch("SHMPOOL_SHARE"),
    )


def trace_path() -> str | None:
    """Whether it can be written is found out later, since that must not stop the job."""
    value = variable("SHMPOOL_TRACE")
    if value.lower() in OFF:
        return None
    path = "shmpool-trace.json" if value.lower() in _ON else os.path.expanduser(value)
    with contextlib.suppress(FileNotFoundError):  # the working directory has been deleted
        path = os.path.join(os.getcwd(), path)
    return path


def variable(name: str) -> str:
    """Read a variable without the spaces and quotes that env files leave around it."""
    return os.environ.get(name, "").strip().strip("'\"").strip()


def is_opted_in() -> bool:
    """A malformed value counts, so that the first loader can report it."""
    side = compared_side()
    return side == "shmpool" if side else variable("SHMPOOL").lower() not in OFF


def compared_side() -> str:
    """Under ``shmpool compare`` it is "stock" or "shmpool", which overrules the program."""
    return variable("_SHMPOOL_COMPARE_SIDE")


def switch(name: str, default: bool = False) -> bool:
    value = variable(name)
    if value.lower() not in _ON + OFF:
        raise ValueError(
            f"shmpool: {name}={value!r} is neither on nor off."
            " Use 1, true, yes or on; or 0, false, no or off."
        )
    return value.lower() in _ON if value else default


def is_switched_off(name: str) -> bool:
    """For where a malformed value cannot be reported, and must not stop the program."""
    return variable(name).lower() in OFF[1:]


def is_switched_on(name: str) -> bool:
    return variable(name).lower() in _ON


def unknown_variables() -> list[str]:
    """Those that look like settings and are none. SHMPOOL_TEST_* is for the project's own tests."""
    names = [name for name in os.environ if name.upper().startswith("SHMPOOL") and variable(name)]
    known = ("SHMPOOL", *VARIABLES)
    return sorted(name for name in names if name not in known and "_TEST_" not in name)


def about_unknown(name: str) -> str:
    endings = [known.removeprefix("SHMPOOL") for known in ("SHMPOOL", *VARIABLES)]
    nearest = difflib.get_close_matches(name.upper().removeprefix("SHMPOOL"), endings, 1, 0.5)
    hint = f"The settings are {', '.join(VARIABLES)}."
    if nearest:
        hint = f"Did you mean SHMPOOL{nearest[0]}?"
    return f"{name} is not a setting, and is ignored. {hint}"


@functools.cache
def _warn_once_of(name: str) -> None:
    logging.getLogger("shmpool").warning("shmpool: %s", about_unknown(name))


def _given(argument: str, value: object, name: str) -> tuple[str, object]:
    return (argument, value) if value is not None else (name, variable(name) or None)


def _bytes(name: str, value: object) -> int:
    amount = -1.0
    if isinstance(value, str):
        if match := _SIZE.fullmatch(value.strip().lower().replace("_", "")):
            amount = float(match[1]) * 1024 ** " kmgtp".index(match[2] or " ")
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = float(max(min(value, _LARGEST_SIZE), -1))  # type: ignore[arg-type]
    if not (amount == 0 or amount >= 1):
        raise ValueError(
            f"shmpool: {name}={value!r} is not a size. Give a number of bytes, or a number with"
            " a unit such as '512Mi', '2g', '2 GB' or '1.5GiB'; every unit is a power of 1024."
        )
    return int(min(amount, _LARGEST_SIZE))


def _directory(name: str, value: object) -> str | None:
    if value is None:
        return None
    if isinstance(value, str | os.PathLike):
        path = os.path.expanduser(os.fsdecode(value))
        if os.path.isdir(path):
            return os.path.abspath(path)
    raise ValueError(
        f"shmpool: {name}={value!r} is not a directory. Give an existing one such as '/dev/shm',"
        " or leave it unset to use a memfd."
    )
