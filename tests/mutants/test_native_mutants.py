"""The native tests can fail: each rule is broken in a copy of the sources, and one must notice."""

import re
import shutil

import pytest

from mutating import ENV
from native_mutants import MUTANTS
from support import ROOT, after, run

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """A copy of the sources, built file by file so that a mutant recompiles only its own."""
    tree = tmp_path_factory.mktemp("mutants")
    shutil.copytree(ROOT / "csrc", tree / "csrc")
    options = [f"-DSHMPOOL_CSRC={tree / 'csrc'}", "-DCMAKE_UNITY_BUILD=OFF"]
    run("cmake", "-S", ROOT / "tests/native", "-B", tree, *options, env=ENV)
    return tree


def build_and_run(tree, command, *, passes):
    target, *arguments = command
    run("cmake", "--build", tree, "--target", target, env=ENV, timeout=800)
    # The shell reports how the program ended, whether by a status or by a signal.
    report = ["bash", "-c", '"$@"; echo "status $?"', "-"]
    out, err = run(*report, tree / target, *arguments, within=after(f"cd {tree}"))
    if out.startswith("skipped: "):
        pytest.skip(out.splitlines()[0])
    assert out.endswith("status 0\n") == passes, out + err
    return err


@pytest.mark.parametrize("command", sorted({m.command for m in MUTANTS.values()}), ids=str)
def test_control_passes_with_no_rule_broken(tree, command):
    assert build_and_run(tree, command, passes=True) == ""


@pytest.mark.parametrize("name", MUTANTS)
def test_broken_rule_is_caught(tree, name):
    mutant = MUTANTS[name]
    source = tree / "csrc" / mutant.file
    text = source.read_text()
    assert text.count(mutant.rule) == 1
    source.write_text(text.replace(mutant.rule, mutant.broken))
    try:
        err = build_and_run(tree, mutant.command, passes=False)
    finally:
        source.write_text(text)
    assert re.search(mutant.complaint, err), err
