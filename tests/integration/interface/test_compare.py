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

from shmpool._cli.compare import report
from support import HELPERS, MIB, START_METHODS, python, small_shm, wait_until

PROGRAMS = HELPERS / "programs"
JOB = [sys.executable, PROGRAMS / "compared.py"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]
long = pytest.mark.long

pytestmark = pytest.mark.timeout(600)


class Comparison:
    """Runs the command, and checks that it has left no process and no temporary file."""

    def __init__(self, notes, scratch):
        self.notes, self.scratch = notes, scratch
        self.env = {"NOTES": str(notes), "TMPDIR": scratch, "GLOO_SOCKET_IFNAME": "lo"}

    def __call__(self, *arguments, env=None, **options):
        command = ["-m", "shmpool", "compare", "--yes", "--rounds=1", *arguments]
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
        "unstable_fields": [],
    }
    loaders = [(each["dataset"], each["samples"]) for each in result["loaders"]]
    assert loaders == [("Subset of Drawn", 8), ("Subset of Drawn", 8), ("Drawn", 4)]
    for loader in result["loaders"]:
        (row,) = loader["rows"]
        assert row["workers"] == 1 and row["pool_was_on"] and row["gain"]["within_noise"] is None
        assert min(row[side]["peak_memory_bytes"] for side in ("stock", "shmpool")) > 50 * MIB
    noted = compare.noted()
    assert set(noted) == {"0 False 1", "1 True 1", "1 True 0"} and len(noted) == 6 * 20
    assert "6 times" in compare.err and "stopped early" in compare.err
    assert "run 6 of 6" in compare.err and "SHMPOOL_SIZE=8m" in compare.err


@long
def test_one_planted_bit_is_found_and_named(compare):
    out = compare("--", *JOB, "planted", status=1)
    assert 'batch 17, ["image"]: the values differ (Tensor float32 (2, 8192))' in out
    assert "identical" not in out and "best:" not in out
    assert out.splitlines()[-1].startswith("shmpool is NOT safe for this job")


def test_each_loader_has_its_own_verdict_on_the_fields_in_which_stock_repeats_itself(compare):
    result = compare("--json", "--", *JOB, "verdicts", status=1)
    found = [loader["batches"] for loader in result["loaders"]]
    assert [(each["verdict"], each["unstable_fields"]) for each in found] == [
        ("identical", ['["ops"][0]["id"]']),
        ("different", ['["id"]']),
        ("inconclusive", ["[0]"]),
        ("identical", []),  # though a thread has read further ahead on one side
        ("different", []),
    ]
    assert (found[1]["difference"]["batch"], found[1]["difference"]["place"]) == (2, '["x"]')
    assert (found[3]["compared"], found[3]["total"]) == (8, 10)
    assert found[4]["difference"]["found"] == ["a batch", "no batch"]
    assert result["batches"]["verdict"] == "different" and "NOT safe" in result["conclusion"]


@pytest.mark.parametrize(
    "how", ["loop", *(pytest.param(each, marks=long) for each in ("prefetch", "thread"))]
)
def test_run_is_not_stopped_while_it_saves(compare, how):
    out = compare("--batches=4", "--", *JOB, "saves", how)
    assert compare.noted() == ["began", "saved"] * 5
    assert compare.notes.with_suffix(".saved").read_text() == "whole"
    assert re.fullmatch("shmpool is safe for .* saves no time.* no workers.*", out.splitlines()[-1])


@long
def test_rank_is_not_stopped_while_it_saves_though_the_other_waits(compare):
    compare("--batches=4", "--", *TORCHRUN, JOB[1], "saves_on_one_rank")
    assert compare.noted() == ["began", "saved"] * 5


@pytest.mark.parametrize("answer", [None, "\n", "no\n", "\x04", "y\n", " Yes \n"])
def test_nothing_runs_without_a_yes_on_a_terminal(answer, tmp_path):
    ours, its = os.openpty()
    os.write(ours, (answer or "").encode())
    command = [sys.executable, "-m", "shmpool", "compare", "--", "touch", tmp_path / "ran"]
    source = {"input": b"yes\n"} if answer is None else {"stdin": its}
    status = subprocess.run(command, stderr=its, timeout=100, **source).returncode
    os.set_blocking(ours, False)
    said = " ".join(os.read(ours, 4096).decode().split())
    os.close(ours), os.close(its)
    assert (tmp_path / "ran").exists() == ("y" in (answer or "").lower()) and status == 2
    assert "up to 9 times" in said and "rotates" in said and ("--yes" in said) == (answer is None)


@long
def test_count_of_workers_that_changes_a_streams_samples_is_marked_and_never_best(compare):
    result = compare("--workers=3", "--json", "--", *JOB, "streams")
    same = [loader["rows"][0]["same_samples"] for loader in result["loaders"]]
    assert same == [False, False, True, False, None]
    assert [bool(each["best"]) for each in result["loaders"]] == [each is True for each in same]
    text = report.render(result)
    assert text.count("gives OTHER SAMPLES") == 3 and text.count("too short to tell") == 1
    assert "num_workers=3" in result["conclusion"] and "samples" in result["conclusion"]


@long
def test_best_has_the_shortest_epoch_and_the_fewest_workers_and_no_first_step_is_timed(compare):
    result = compare("--workers=2,1,0", "--json", "--", *JOB, "slow_to_start")
    slow_start, slow_steps = result["loaders"]
    assert [row["stock"]["batches_per_second"] for row in slow_start["rows"]] == [1, 1, 0.5]
    assert [row["stock"]["epoch_seconds"] for row in slow_start["rows"]] == [28, 28, 16]
    assert [loader["best"]["workers"] for loader in (slow_start, slow_steps)] == [0, 1]


@pytest.mark.parametrize(
    ("times", "waited", "words"),
    [
        ([7.5, 7.4, 7.6], 0.5, "it saves 25% of an epoch's time."),
        ([11, 11, 11], 0.5, "it adds 10% to an epoch's time."),
        ([9, 10, 10.5], 0.01, "from the noise, because the loop hardly waits for data."),
        ([9, 10, 10.5], 0.6, "from the noise, because both sides wait as long for data."),
    ],
)
def test_last_sentence_says_what_is_saved_or_why_nothing_is(times, waited, words):
    row = {"workers": 2, "same_samples": True, "stock_failed": False, "pool_was_on": True}
    row["stock"] = {"epoch_times": [10, 10, 10], "waited_fraction": waited}
    batches = {"verdict": "identical", "unstable_fields": [], "unread_types": []}
    loader = {"rows": [row | {"shmpool": {"epoch_times": times}}]}
    sentence = report.conclusion({"batches": batches, "loaders": [loader]}, [None])
    assert sentence.startswith("shmpool is safe for this job, and ") and sentence.endswith(words)


@long
def test_shared_memory_with_no_descriptor_does_not_hide_a_file_from_the_peak(compare):
    [row] = compare("--batches=4", "--json", "--", *JOB, "pins")["loaders"][0]["rows"]
    stock, pooled = (row[side]["peak_memory_bytes"] for side in ("stock", "shmpool"))
    assert stock > 256 * MIB and 120 * MIB < pooled - stock < 150 * MIB


@long
def test_dataset_is_shared_on_shmpools_side_alone(compare):
    result = compare("--json", "--", *JOB, "shared", env={"SHMPOOL_SHARE": "1"}, status=1)
    assert set(compare.noted()) == {"0 True", "1 False"}
    assert [each["batches"]["verdict"] for each in result["loaders"]] == ["identical", "different"]


@long
def test_view_must_keep_its_gaps_and_a_tensor_its_requires_grad(compare):
    loaders = compare("--json", "--", *JOB, "views", status=1)["loaders"]
    assert [each["batches"]["difference"] is None for each in loaders] == [True, False, False]


SEEDS_FIRST = """
import random
import numpy as np
np.random.seed(5), random.seed(5)
import torch
DRAWN = np.random.rand(), random.random()

def collate(_):
    return DRAWN

if __name__ == "__main__":
    options = {"collate_fn": collate, "num_workers": 1, "multiprocessing_context": "forkserver"}
    list(torch.utils.data.DataLoader(range(2), **options))
"""


@long
def test_script_that_seeds_before_it_imports_torch_is_identical_under_a_fork_server(compare):
    (script := compare.notes.with_name("train.py")).write_text(SEEDS_FIRST)
    assert "identical (2 of 2; stock repeats itself)" in compare("--", sys.executable, script)


@long
def test_loader_that_a_library_makes_is_headed_by_the_programs_own_line(compare, tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    (library / "wraps.py").write_text(
        "import torch\ndef make(): return torch.utils.data.DataLoader(range(2))"
    )
    (script := tmp_path / "train.py").write_text("import wraps\n\nlist(wraps.make())")
    out = compare("--", sys.executable, script, env={"PYTHONPATH": str(library)})
    assert "made at train.py:3\n" in out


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
    unequal, equal = (re.split("  +", row)[:5] for row in re.findall("^0 .*", out, re.MULTILINE))
    assert unequal == ["0", "0.25 -> 0.50", "2.00 (2.00-2.00)", "75% -> 50%", "7.00 -> 7.00 s"]
    assert equal[1:3] == ["0.50 -> 0.50", "1.00 (1.00-1.00), within noise"]
    assert "best: SHMPOOL=1 with num_workers=0\n" in out and "Try --workers" in out


@long
@pytest.mark.parametrize("method", START_METHODS)
def test_every_start_method_under_python_m(compare, method):
    env = {"PYTHONPATH": str(PROGRAMS)}
    out = compare("--", sys.executable, "-m", "compared", "ordinary", method, env=env)
    assert out.startswith("batches: identical (8 of 8; stock repeats itself)\n")
    assert "pool was off" not in out
    assert compare.noted() == ["0 False", "1 True", "0 False", "1 True", "0 False"]


@long
def test_batches_are_compared_at_equal_numbers_of_workers(compare):
    result = compare("--workers", "0, 2", "--json", "--", *JOB, "ordinary")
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
        " import compared, torch; compared.ordinary();"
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
    result = compare("--batches=6", "--json", "--", *TORCHRUN, JOB[1], "ranks", status=1)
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
    command = [sys.executable, "-m", "shmpool", "compare", "--yes", "--", *JOB, "stubborn", "600"]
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
    assert re.search(r"^1 +failed -> \d", out, re.MULTILINE) and "best: SHMPOOL=1" in out


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([], ["no command was given"]),
        (["no-such-program"], ["'no-such-program': it was not found"]),
        (["/"], ["Permission denied"]),
        (["sh", "-c", "seq 100; exit 3"], ["both sides: it exited with status 3", "99\n    100"]),
        (["sh", "-c", "kill -9 $$"], ["killed by signal 9"]),
        (["seq", "7", "8"], ["no loader that could be seen", "    7\n    8"]),
        pytest.param([sys.executable, "-c", "import torch"], ["read no loader"], marks=long),
    ],
)
def test_command_that_gives_no_result_is_explained(compare, command, words):
    assert compare("--", *command, status=2) == ""
    assert all(each in compare.err for each in words) and "Traceback" not in compare.err


@long
def test_failing_only_on_shmpool_is_an_error(compare):
    result = compare("--json", "--", *JOB, "ordinary", env={"SHMPOOL_SIZE": "lots"}, status=2)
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
    command = ["-m", "shmpool", "compare", "--yes", "--", "true"]
    _, err = python("-X", "importtime", *command, status=2)
    assert "shmpool._cli" in err and not re.search(r"\| +torch$", err, re.MULTILINE)
