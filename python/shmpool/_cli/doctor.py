"""``shmpool doctor``: what this machine offers the pool, and whether a real batch gets through."""

import json
import os
import platform
import resource
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import _activate, _pool
from .._base import _core, config
from .._base.errors import amount
from .._base.runtime import runtime

# A new interpreter, which has imported only torch when it looks for the variable's effect.
_PROBE = """
import torch
automatic = torch.multiprocessing.get_sharing_strategy() == "shmpool"
from shmpool._cli.doctor import probe
probe(automatic)
"""
_PROBE_SECONDS = 120


def examine() -> dict[str, Any]:
    report: dict[str, Any] = {
        "shmpool": config.VERSION,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "dev_shm": _attempt(_dev_shm),
        "memory": _attempt(_memory),
        "descriptor_limit": _limit(resource.RLIMIT_NOFILE),
        "address_space_limit": _limit(resource.RLIMIT_AS),
        "file_size_limit": _limit(resource.RLIMIT_FSIZE),
        "settings": _attempt(_settings),
        "batch": _attempt(_send_a_batch),
    }
    report["variable_takes_effect"] = report["batch"].pop("automatic", False)
    speed_ups_off = report["batch"].pop("speed_ups_off", [])
    problem = report["settings"].get("error") or report["batch"].get("error")
    if problem:
        verdict = f"The pool cannot work here. {problem}"
    elif report["variable_takes_effect"]:
        verdict = "The pool works here. Turn it on with SHMPOOL=1."
    else:
        verdict = (
            "The pool works here, but SHMPOOL=1 alone does not turn it on. Unset"
            " TORCH_DEVICE_BACKEND_AUTOLOAD if it is set, or call shmpool.enable()."
        )
    report |= {"ok": not problem, "verdict": verdict, "speed_ups_off": speed_ups_off}
    return report | {"unknown_variables": config.unknown_variables()}


def render(report: dict[str, Any]) -> str:
    def part(key: str, words: Callable[[dict[str, Any]], str]) -> str:
        return f"failed: {report[key]['error']}" if "error" in report[key] else words(report[key])

    def size(value: int | None) -> str:
        return "unlimited" if value is None else amount(value)

    rows = {
        "versions": "shmpool {shmpool}, torch {torch}, Python {python}".format_map(report),
        "/dev/shm": part("dev_shm", lambda x: f"{size(x['used'])} used of {size(x['size'])}"),
        "memory": part(
            "memory",
            lambda x: f"{size(x['available'])} available of {size(x['limit'])} ({x['source']})",
        ),
        "descriptors": f"{report['descriptor_limit'] or 'unlimited'} (ulimit -n)",
        "address space": f"{size(report['address_space_limit'])} (ulimit -v)",
        "file size": f"{size(report['file_size_limit'])} (ulimit -f)",
        "settings": part(
            "settings",
            lambda x: (
                f"SHMPOOL {'on' if x['on'] else 'off'}, size {size(x['size'])}, max_size"
                f" {size(x['max_size'])}, in {x['directory'] or 'a memfd'},"
                f" log {'on' if x['log'] else 'off'}"
                + ("" if x["memory_check"] else ", memory check off")
                + ("" if x["diagnose"] else ", diagnosis off")
                + ("" if x["queues"] else ", queues off")
                + ("" if x["worker_cache"] is None else f", worker cache {size(x['worker_cache'])}")
                + ("" if x["trace"] is None else f", trace to {x['trace']}")
            ),
        ),
        "SHMPOOL=1": "takes effect" if report["variable_takes_effect"] else "has no effect",
        "test batch": part("batch", lambda x: f"{size(x['bytes'])} came intact through a worker"),
    }
    if unknown := report["unknown_variables"]:
        rows["unknown"] = " ".join(map(config.about_unknown, unknown))
    if "error" not in report["batch"]:
        rows["worker memory"] = " ".join(report["speed_ups_off"]) or "torch's and NumPy's is reused"
    return "".join(f"{name:<15}{text}\n" for name, text in rows.items()) + f"\n{report['verdict']}"


def probe(automatic: bool) -> None:
    print(json.dumps({"automatic": automatic} | _attempt(_load_a_batch)))


def _attempt(look: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return look()
    except Exception as error:
        # An error from a worker has that worker's traceback before its own words.
        words = str(error).rpartition("\nOriginal Traceback")[2].splitlines()
        own = [line for line in words if not line.startswith(" ")]
        return {"error": " ".join(own) or type(error).__name__}


def _settings() -> dict[str, Any]:
    settings = config.read()._asdict()
    del settings["size_is_default"]
    return {"on": config.switch("SHMPOOL")} | settings


def _dev_shm() -> dict[str, Any]:
    total, used, _ = shutil.disk_usage("/dev/shm")
    return {"size": total, "used": used}


def _memory() -> dict[str, Any]:
    room = runtime.headroom().tightest()
    return {"limit": room.limit, "available": room.available, "source": room.source}


def _limit(kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    return None if soft == resource.RLIM_INFINITY else soft


def _send_a_batch() -> dict[str, Any]:
    # The probe's loader must not write over the trace of a real job.
    environment = os.environ | {"SHMPOOL": "1", "SHMPOOL_TRACE": ""}
    command = [sys.executable, "-c", _PROBE]
    try:
        run = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return {"error": f"No batch came through a worker in {_PROBE_SECONDS} s."}
    if run.returncode != 0:
        last_words = run.stderr.strip().rpartition("\n")[2]
        return {"error": f"The test process ended with status {run.returncode}. {last_words}"}
    return dict(json.loads(run.stdout.splitlines()[-1]))


def _load_a_batch() -> dict[str, Any]:
    _activate.enable(config.read())
    rows = torch.arange(64 * 1024, dtype=torch.int32).reshape(64, -1)
    dataset = torch.utils.data.TensorDataset(rows)
    [[batch]] = torch.utils.data.DataLoader(dataset, batch_size=64, num_workers=1, timeout=60)
    if _pool.stats().allocations == 0:
        return {"error": "The batch did not go through the pool."}
    if not torch.equal(batch, rows):
        return {"error": "The batch arrived with wrong contents."}
    # This process ends here, so it can try the hooks that only workers otherwise get.
    speed_ups_off = _core.start_worker_memory(runtime.headroom(), runtime.settings().worker_cache)
    return {"bytes": batch.nbytes, "speed_ups_off": speed_ups_off}
