"""The tests can fail: each safety rule is broken in a copy of the sources, and one must notice."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from support import ROOT, run

MUTANTS = {
    "hold rule: an unread message holds nothing": (
        "ledger/ledger.cpp",
        "held(kSentRow, word) | held(kForeverRow, word)",
        "held(kForeverRow, word)",
        ["asan", "unread_message_comes_back_when_its_sender_dies"],
    ),
    "hold rule: a receiver holds nothing": (
        "ledger/ledger.cpp",
        "    held(row, id / 64) |= bit(id);\n    held(kSentRow",
        "    held(kSentRow",
        ["soak", 100, 10_000, 1],
    ),
    "serial check": (
        "ledger/ledger.cpp",
        "if (record(id).serial != parcel.serial) throw StaleHandle();",
        "",
        ["asan", "old_handle_does_not_open_a_later_message_in_the_same_block"],
    ),
    "fork copy": (
        "pool/membership.cpp",
        "if (seated()) ledger_.copy_holds(",
        "if (false) ledger_.copy_holds(",
        ["asan", "forked_child_keeps_a_block_that_the_parent_drops"],
    ),
    "private pages: a fork shares them": (
        "pool/private_pages.cpp",
        "remap(pages.range, os::Sharing::kCopyOnWrite)",
        "true",
        ["asan", "no_write_to_a_private_block_crosses_a_fork"],
    ),
    "private pages: they stay private when the block is reused": (
        "pool/private_pages.cpp",
        "remap(pages.range, os::Sharing::kShared)",
        "true",
        ["asan", "no_write_to_a_private_block_crosses_a_fork"],
    ),
    "recovery": (
        "pool/locks.h",
        "if (owner_died) header.needs_rebuild = true;",
        "(void)owner_died;",
        ["soak", 500, 100_000, 1],
    ),
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", MUTANTS)
def test_broken_rule_is_caught(name, tmp_path):
    file, rule, broken, (target, *arguments) = MUTANTS[name]
    source = shutil.copytree(ROOT / "csrc", tmp_path / "csrc") / file
    assert source.read_text().count(rule) == 1
    source.write_text(source.read_text().replace(rule, broken))
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run(
        "cmake",
        "-S",
        ROOT / "tests/native",
        "-B",
        tmp_path,
        f"-DSHMPOOL_CSRC={source.parents[1]}",
        env=env,
    )
    run("cmake", "--build", tmp_path, "--target", target, env=env, timeout=500)
    out, err = run(tmp_path / target, *arguments, status=None)
    print(err)
    # Both programs are silent on stderr when they pass; a hung soak dies without its summary.
    assert err or (target == "soak" and not out)
    assert "tests().contains" not in err, "there is no test of that name"
