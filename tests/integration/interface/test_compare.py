import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

from support import HELPERS, MIB, START_METHODS, python, small_shm, wait_until

PROGRAMS = HELPERS / "programs"
JOB = [sys.executable, PROGRAMS / "compared.py"]
long = pytest.mark.long

pytestmark = pytest.mark.timeout(600)


class Comparison:
    """Runs the command, and checks that it has left no process and no temporary file."""

    def __init__(self, notes, scratch):
        self.notes, self.scratch = notes, scratch
        self.env = {"NOTES": str(notes), "TMPDIR": scratch, "GLOO_SOCKET_IFNAME": "lo"}

    def __call__(self, *arguments, env=None, **options):
        command = ["-m", "shmpool", "compare", "--rounds=1", *arguments]
        out, self.err = python(*command, env=self.env | (env or {}), timeout=550, **options)
        self.check_nothing_is_left()
        return json.loads(out) if "--json" in arguments else out

    def noted(self):
        return self.notes.read_text().splitlines() if self.notes.exists() else []

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [
            each for each in found if (each.info["environ"] or {}).get("TMPDIR") == self.scratch
        ]

    def check_nothing_is_left(self):
        assert self.processes() == []
        lasting = ("torchinductor", "torchelastic")  # torch leaves these after any run
        assert [name for name in os.listdir(self.scratch) if not name.startswith(lasting)] == []


@pytest.fixture
def compare(tmp_path):
    with tempfile.TemporaryDirectory() as scratch:  # tmp_path is too long for a socket's address
        comparison = Comparison(tmp_path / "notes", scratch)
        yield comparison
        for process in comparison.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()


def test_each_loader_of_an_endless_job_gets_a_table_and_stock_never_imports_shmpool(compare):
    env = {"SHMPOOL": "1", "SHMPOOL_SIZE": "8m"}
    result = compare("--batches=20", "--workers=1", "--json", "--", *JOB, "subsets", env=env)
    assert result["batches"] == {
        "verdict": "identical",
        "compared": 20,
        "total": 20,
        "difference": None,
        "unread_types": [],
    }
    loaders = [(each["dataset"], each["samples"]) for each in result["loaders"]]
    assert loaders == [("Subset of Drawn", 8), ("Subset of Drawn", 8), ("Drawn", 4)]
    for loader in result["loaders"]:
        (row,) = loader["rows"]
        assert row["workers"] == 1 and row["pool_was_on"] and row["gain"]["within_noise"] is None
        assert min(row[side]["peak_memory_bytes"] for side in ("stock", "shmpool")) > 50 * MIB
    noted = compare.noted()
    assert set(noted) == {"0 False 1", "1 True 1"} and len(noted) <= 5 * 20
    assert "5 times" in compare.err and "stopped early" in compare.err
    assert "run 5 of 5" in compare.err and "SHMPOOL_SIZE=8m" in compare.err


def test_one_planted_bit_is_found_and_named(compare):
    out = compare("--", *JOB, "planted", status=1)
    assert 'batch 17, ["image"]: the values differ (Tensor float32 (2, 8192))' in out
    assert "identical" not in out and "best:" not in out


@long
def test_a_missing_last_batch_is_a_difference(compare):
    out = compare("--", *JOB, "short", status=1)
    assert "batch 7: stock has a batch, and shmpool has no batch" in out


@long
def test_nothing_is_concluded_if_stock_differs_from_itself(compare):
    out = compare("--", *JOB, "unseeded")
    assert "nothing can be concluded" in out and 'batch 0, ["image"]' in out
    assert "default_rng()" in out


@long
def test_figures_leave_out_hashing_and_the_first_batch_and_noise_is_called_noise(compare):
    out = compare("--rounds=2", "--", *JOB, "clocked")
    unequal, equal = (re.split("  +", row)[:6] for row in re.findall("^0 .*", out, re.MULTILINE))
    assert unequal == ["0", "0.25", "0.50", "2.00 (2.00-2.00)", "75% -> 50%", "7.00 -> 7.00 s"]
    assert equal[1:4] == ["0.50", "0.50", "1.00 (1.00-1.00), within noise"]
    assert "best: SHMPOOL=1 with num_workers=0\n" in out and "Try --workers" in out


@long
@pytest.mark.parametrize("method", START_METHODS)
def test_every_start_method_under_python_m(compare, method):
    env = {"PYTHONPATH": str(PROGRAMS)}
    out = compare("--", sys.executable, "-m", "compared", "plain", method, env=env)
    assert out.startswith("batches: identical (8 of 8; stock repeats itself)\n")
    assert "pool was off" not in out
    assert compare.noted() == ["0 False", "1 True", "0 False", "1 True", "0 False"]


@long
def test_batches_are_compared_at_equal_numbers_of_workers(compare):
    result = compare("--workers", "0, 2", "--json", "--", *JOB, "plain")
    assert (result["batches"]["verdict"], result["batches"]["compared"]) == ("identical", 16)
    rows = result["loaders"][0]["rows"]
    assert [(row["workers"], row["pool_was_on"]) for row in rows] == [(0, False), (2, True)]


@long
def test_loader_that_keeps_no_order_is_checked_in_order(compare):
    out = compare("--", *JOB, "unordered")
    assert "identical (16 of 16" in out and "checked in order" in out


@long
def test_program_that_asks_for_the_pool_itself_still_gets_a_stock_side(compare):
    code = (
        "import os; os.environ['SHMPOOL'] = '1'; import shmpool; shmpool.enable(size='8MiB');"
        " import compared, torch; compared.plain();"
        " compared.note(torch.multiprocessing.get_sharing_strategy(), shmpool.stats().allocations)"
    )
    out = compare("--", sys.executable, "-c", code, env={"PYTHONPATH": str(PROGRAMS)})
    stock, pooled = compare.noted()[1:4:2]
    assert "identical" in out and stock == "file_descriptor 0"
    assert re.fullmatch(r"shmpool [1-9]\d*", pooled)


@long
def test_strategy_and_variable_inside_the_command_do_not_decide_the_side(compare):
    assert "identical" in compare("--", "env", "SHMPOOL=1", *JOB, "by_strategy")
    assert compare.noted()[:2] == ["1 False", "1 True"]


@long
def test_torchrun_ranks_are_stopped_together_and_a_difference_names_its_rank(compare):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", JOB[1], "ranks"]
    result = compare("--batches=6", "--json", "--", *command, status=1)
    difference = result["batches"]["difference"]
    assert (difference["rank"], difference["batch"], difference["place"]) == (1, 3, '["image"]')
    assert result["batches"]["compared"] == 12
    assert [loader["processes"] for loader in result["loaders"]] == [2]


@long
def test_stopping_runs_no_handler_and_no_later_step_and_leaves_no_file_in_dev_shm(compare):
    script = ["sh", "-c", '"$@"; echo published >> "$NOTES"', "-", *JOB]
    within = [*small_shm(), "sh", "-c", '"$@" && ls /dev/shm >&2', "-"]
    out = compare("--batches=4", "--", *script, "stubborn", 0, "file_system", within=within)
    assert "identical (4 of 4" in out and set(compare.noted()) == {"batch"}
    assert "torch_" not in compare.err


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=long)])
def test_interrupt_leaves_no_process(compare, number):
    command = [sys.executable, "-m", "shmpool", "compare", "--", *JOB, "stubborn", "600"]
    with subprocess.Popen(
        command,
        env=os.environ | compare.env,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(compare.noted)
            assert len(compare.processes()) >= 5  # with the trainer, two workers and the daemon
        finally:
            process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=100)[1]
    assert process.returncode == 128 + number and compare.noted() == ["batch"]
    compare.check_nothing_is_left()


@long
@pytest.mark.parametrize(("collate", "words"), [("", "exited with status 1"), ("own", "hung")])
def test_failing_only_on_stock_is_a_result(compare, collate, words):
    out = compare("--", *JOB, "large", collate, within=small_shm())
    assert f"fails only on stock: it {words}" in out and "not compared" in out
    assert re.search(r"^1 +failed +\d", out, re.MULTILINE) and "best: SHMPOOL=1" in out


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([], ["no command was given"]),
        (["no-such-program"], ["'no-such-program': it was not found"]),
        (["/"], ["Permission denied"]),
        (["sh", "-c", "seq 100; exit 3"], ["both sides: it exited with status 3", "99\n    100"]),
        (["sh", "-c", "kill -9 $$"], ["killed by signal 9"]),
        (["seq", "7", "8"], ["no loader that could be seen", "    7\n    8"]),
        pytest.param([sys.executable, "-c", "import torch"], ["without a batch"], marks=long),
    ],
)
def test_command_that_gives_no_result_is_explained(compare, command, words):
    assert compare("--", *command, status=2) == ""
    assert all(each in compare.err for each in words) and "Traceback" not in compare.err


@long
def test_failing_only_on_shmpool_is_an_error(compare):
    result = compare("--json", "--", *JOB, "plain", env={"SHMPOOL_SIZE": "lots"}, status=2)
    assert "on shmpool, after it had worked on stock" in result["error"]
    assert "SHMPOOL_SIZE='lots'" in result["output"] and "not a setting" not in result["output"]


@pytest.mark.parametrize("option", ["--batches=1", "--workers=2,x", "--rounds=0"])
def test_bad_number_is_refused_before_any_run(compare, option):
    compare(option, "--", "touch", compare.notes, status=2)
    assert "is not a whole number of" in compare.err and not compare.notes.exists()


def test_program_that_is_not_compared_loads_only_the_entry_point():
    code = (
        "import sys; at_start = {*sys.modules}; import torch;"  # an editable install has a finder
        " print(*[name for name in {*sys.modules} - at_start if 'shmpool' in name])"
    )
    assert python("-c", code)[0].split() == ["_shmpool_boot"]


def test_the_command_does_not_import_torch():
    _, err = python("-X", "importtime", "-m", "shmpool", "compare", "--", "true", status=2)
    assert "shmpool._cli" in err and not re.search(r"\| +torch$", err, re.MULTILINE)
