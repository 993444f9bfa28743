"""The rules of the sweep, a way to break each, and the test that must then fail."""

from mutating import Mutant

SWEEP = "datasets/test_sweep.py::test_"
LIKE_STOCK = SWEEP + "workers_that_change_records_send_what_they_send_on_stock_and_keep_one_copy"
GOES_ON = (SWEEP + "sweeps_go_on_and_change_nothing_in_a_worker_that[{}]").format
STAYS_OFF = (SWEEP + "worker_that_cannot_sweep_says_why_and_takes_no_memory_for_it[{}]").format

MUTANTS = {
    "a page is dropped without being compared": Mutant(
        "sweep/pages.cpp",
        "return std::memcmp(shared.data(), &own[number * page], page) == 0;",
        "return true;",
        LIKE_STOCK,
    ),
    "pages that differ are not carried over": Mutant(
        "sweep/pages.cpp",
        "std::memcpy(shared + at, &own[at], page);",
        "(void)at;",
        LIKE_STOCK,
    ),
    "a region is read before it is written": Mutant(
        "sweep/shared_copy.cpp",
        "(index) >= State::kWritten",
        "(index) >= State::kClaimed",
        SWEEP + "worker_that_is_killed_while_it_writes_the_shared_copy_harms_no_other",
    ),
    "a new region is taken for the old one at its address": Mutant(
        "sweep/regions.cpp",
        " && found->second.serial == region.serial",
        "",
        GOES_ON("Frees"),
    ),
    "signals are not blocked": Mutant(
        "os/process_state.cpp",
        "sigfillset(&all);",
        "sigemptyset(&all);",
        SWEEP + "write_by_a_native_signal_handler_is_not_lost",
    ),
    "a thread in a system call counts as idle": Mutant(
        "os/process_state.cpp",
        "!is_private_wait) return ThreadWait::kOther;",
        "!is_private_wait) return ThreadWait::kUntilWoken;",
        STAYS_OFF("pipe-another thread"),
    ),
    "a wait with a time-out counts as idle": Mutant(
        "sweep/standstill.cpp",
        "  if (thread.is_ours) return wait == ThreadWait::kUntilWokenOrDue;",
        "  if (wait == ThreadWait::kUntilWokenOrDue) return true;",
        STAYS_OFF("timed_wait-another thread"),
    ),
    "a wait that another process can end counts as idle": Mutant(
        "os/process_state.cpp",
        "command == FUTEX_WAIT_BITSET_PRIVATE",
        "(command & FUTEX_CMD_MASK) == FUTEX_WAIT_BITSET",
        STAYS_OFF("shared_wait-another thread"),
    ),
    "a running thread counts as idle": Mutant(
        "sweep/standstill.cpp",
        "return wait == ThreadWait::kUntilWoken;",
        "return true;",
        STAYS_OFF("spin-another thread"),
    ),
    "a handler may run on an idle thread": Mutant(
        "sweep/standstill.cpp",
        "os::signal_handled_outside(interpreter))",
        "os::signal_handled_outside(interpreter); false)",
        STAYS_OFF("signal_on_thread-handles signal 10"),
    ),
    "a page's protection is lost": Mutant(
        "sweep/sweeper.cpp",
        " || !still.is_plain_memory(region.bytes)",
        "",
        GOES_ON("Protects"),
    ),
    "a worker that has stopped growing is never swept": Mutant(
        "sweep/sweeper.cpp",
        "if (is_stale &&",
        "if (false && is_stale &&",
        SWEEP + "worker_that_has_copied_everything_gives_it_back_once_memory_is_short",
    ),
    "the headroom is not asked": Mutant(
        "sweep/shared_copy.cpp",
        "headroom.require(bytes.size(), bytes.size() * workers_);",
        "(void)headroom;",
        STAYS_OFF("HasNoRoom-no room"),
    ),
}
