import importlib.metadata
import json
import sys
from pathlib import Path

import pytest
import torch

from support import MIB, after, python, run, small_shm


def test_doctor_fits_a_screen_and_ends_in_a_verdict():
    out, err = run(Path(sys.executable).parent / "shmpool", "doctor")
    assert err == "" and len(out.splitlines()) < 24 and torch.__version__ in out
    assert "came intact" in out and out.splitlines()[-1].startswith("The pool works here.")


def test_doctor_reports_the_limits_and_settings_in_force():
    within = [*small_shm(), *after("ulimit -n 300")]
    env = {"SHMPOOL_SIZE": "8m", "SHMPOOL_MAXSIZE": "1g"}
    out, err = python("-m", "shmpool", "doctor", "--json", env=env, within=within)
    report = json.loads(out)
    assert err == "" and report["unknown_variables"] == ["SHMPOOL_MAXSIZE"]
    assert "Did you mean SHMPOOL_MAX_SIZE?" in python("-m", "shmpool", "doctor", env=env)[0]
    assert report["ok"] and report["variable_takes_effect"] and report["descriptor_limit"] == 300
    assert (report["dev_shm"]["size"], report["settings"]["size"]) == (64 * MIB, 8 * MIB)


@pytest.mark.parametrize(
    ("env", "status", "words"),
    [
        ({"SHMPOOL_SIZE": "lots"}, 1, "SHMPOOL_SIZE='lots'"),
        pytest.param({"SHMPOOL_SIZE": "900t"}, 1, "could not reserve", marks=pytest.mark.long),
        pytest.param({"SHMPOOL_MAX_SIZE": "1k"}, 1, "max_size=1 KiB", marks=pytest.mark.long),
        pytest.param(
            {"SHMPOOL_DIR": "/proc"}, 1, "could not create a file in /proc", marks=pytest.mark.long
        ),
        ({"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, 0, "SHMPOOL=1 alone does not turn it on"),
    ],
)
def test_doctor_names_the_trouble_without_a_traceback(env, status, words):
    out, err = python("-m", "shmpool", "doctor", env=env, status=status)
    assert words in out.splitlines()[-1] and "Traceback" not in out + err


def test_help_and_version():
    assert "--json" in python("-m", "shmpool", "doctor", "--help")[0]
    version = importlib.metadata.version("torch-shmpool")
    assert python("-m", "shmpool", "--version")[0] == f"shmpool {version}\n"
