"""`make mutants` is slow and seldom run, so this notices when the code has left a mutant behind."""

import re

import pytest

import native_mutants
import python_mutants
from support import ROOT, TESTS, python


@pytest.mark.parametrize("table", [native_mutants, python_mutants])
def test_every_rule_occurs_once_in_its_file(table):
    def count(mutant):
        folder = "python/shmpool" if mutant.file.endswith(".py") else "csrc"
        return (ROOT / folder / mutant.file).read_text().count(mutant.rule)

    assert [name for name, mutant in table.MUTANTS.items() if count(mutant) != 1] == []


def test_every_native_test_that_a_mutant_names_exists():
    sources = "".join(file.read_text() for file in TESTS.glob("native/*_test.cpp"))
    commands = {mutant.command for mutant in native_mutants.MUTANTS.values()}
    named = {command[1] for command in commands - {native_mutants.SOAK}}
    assert named - set(re.findall(r"^TEST\((\w+)\)", sources, re.MULTILINE)) == set()


def test_every_python_test_that_a_mutant_names_exists():
    mutants = python_mutants.MUTANTS.values()
    named = {f"tests/integration/{mutant.test}" for mutant in mutants}
    files = {ROOT / test.partition("::")[0] for test in named}
    out, _ = python("-m", "pytest", "--collect-only", "--quiet", "-m", "", *files)
    assert named - set(out.splitlines()) == set()
