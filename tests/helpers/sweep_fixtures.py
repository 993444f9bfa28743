"""Running a job of swept_jobs.py under the probe, which checks the heap around each sweep."""

import json
from pathlib import Path

import pytest

import shmpool
from support import HELPERS, python, run

# The job loads the package that this process has, which for a mutant is a copy. An editable install
# finds the package by an import hook, which would win over that.
JOB = f"""
import sys
sys.meta_path[:] = [hook for hook in sys.meta_path if "shmpool" not in type(hook).__module__]
sys.path[:0] = {[str(Path(shmpool.__file__).parents[1]), str(HELPERS)]!r}
import swept_jobs
getattr(swept_jobs, sys.argv[1])(*sys.argv[2:])
"""


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    if not Path("/proc/self/pagemap").exists():
        pytest.skip("needs pagemap")
    library = tmp_path_factory.mktemp("probe") / "probe.so"
    source = HELPERS / "programs/sweep_probe.c"
    run("cc", "-O2", "-shared", "-fPIC", "-pthread", source, "-o", library, "-ldl")
    return library


@pytest.fixture
def swept_job(probe, tmp_path):
    """Returns the checksums of a job's batches, and its workers' reports."""

    def start(name, how=None, **env):
        env = {"SHMPOOL": "1", "LD_PRELOAD": str(probe), **env}
        function = how.__name__ if how else "run"
        results = json.loads(python("-c", JOB, function, name, tmp_path, env=env)[0])
        reports = [each for each in results if isinstance(each, dict)]
        assert reports and not any(each.get("changed_by_sweeps") for each in reports)
        return [each for each in results if isinstance(each, int)], reports

    return start
