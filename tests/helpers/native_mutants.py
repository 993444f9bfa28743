"""The pool's rules, a way to break each, and the native test that must then fail."""

import re
from typing import NamedTuple

SOAK = ("soak", 500, 30_000, 1)
MODEL = "pool_counts_and_contents_follow_the_model"


class Mutant(NamedTuple):
    file: str
    rule: str
    broken: str
    test: str | tuple  # the name of a test, or a program and its arguments
    complaint: str  # a regular expression for what the test must then print

    @property
    def command(self):
        return ("asan", self.test) if isinstance(self.test, str) else self.test


def failed(claim):
    return "failed: " + re.escape(claim)


MUTANTS = {
    "an unread message holds nothing": Mutant(
        "ledger/ledger.cpp",
        "if (record(id).claims > 0) among &= ~bit(id);",
        "(void)id;",
        "unread_message_comes_back_when_its_sender_dies",
        failed("pool->stats().used_bytes == kMiB"),
    ),
    "a receiver holds nothing": Mutant(
        "ledger/ledger.cpp",
        "hold(slot, claim(id).block);",
        "(void)slot;",
        SOAK,
        r"failed: .*intact\(\)|shmpool invariant broken",
    ),
    "one message's end frees a block that others hold": Mutant(
        "ledger/ledger.cpp",
        "--record(claim(id).block).claims;",
        "record(claim(id).block).claims = 0;",
        "block_stays_until_its_last_message_and_its_last_copy_are_gone",
        failed("pool->stats().live_blocks == 1"),
    ),
    "a handle's serial is not checked": Mutant(
        "ledger/ledger.cpp",
        "if (claim(id).serial != handle.serial) throw StaleHandle();",
        "",
        "old_handle_does_not_open_a_later_message_in_the_same_block",
        failed("is_stale(*receiver, old)"),
    ),
    "a handle's pool is not checked": Mutant(
        "ledger/ledger.cpp",
        "if (handle.pool_id != state_.pool_id) throw StaleHandle();",
        "",
        "handle_opens_nothing_in_another_pool_with_the_same_history",
        failed("is_stale(*other, ones)"),
    ),
    "a channel's serial is not checked": Mutant(
        "ledger/ledger.cpp",
        "channel(owner.id) == owner;",
        "true;",
        "message_does_not_pass_to_a_later_channel_with_the_same_id",
        failed("is_stale(*pool, handle)"),
    ),
    "recovery forgets the messages": Mutant(
        "ledger/ledger.cpp",
        "for_each_bit(word, claimed(word), [&](ClaimId id) { ++record(claim(id).block).claims; });",
        "",
        SOAK,
        "invariant broken: a block knows how many messages hold it",
    ),
    "a large block shares a page": Mutant(
        "heap/heap.cpp",
        "start > gap.offset) {",
        "start < gap.offset) {",
        "heap_places_and_merges_blocks_as_the_model_does",
        failed("heap.range(index).offset == *expected"),
    ),
    "the first copy to go ends the hold": Mutant(
        "pool/local_holds.cpp",
        "return --held.count == 0;",
        "return held.count-- > 0;",
        "block_stays_until_its_last_message_and_its_last_copy_are_gone",
        failed("copy->intact()"),
    ),
    "a fork shares private pages": Mutant(
        "pool/local_holds.cpp",
        "remap(id, pages.range, os::Sharing::kCopyOnWrite)",
        "true",
        "no_write_to_a_private_block_crosses_a_fork",
        failed("succeeded(in_child(wipe)) && filled->intact()"),
    ),
    "pages stay private when their block is reused": Mutant(
        "pool/local_holds.cpp",
        "remap(id, node.mapped().range, os::Sharing::kShared)",
        "true",
        "no_write_to_a_private_block_crosses_a_fork",
        failed("arrives_intact(*pool, kMiB)"),
    ),
    "pages that a fork has parted count as shared": Mutant(
        "pool/local_holds.cpp",
        " || found->second.copy_on_write) return false;",
        ") return false;",
        SOAK,
        failed("filled->block.make_shared() == !forks"),
    ),
    "a message belongs to its sender and not its channel": Mutant(
        "pool/messages.cpp",
        "owner.value_or(ledger_.process(sender))",
        "ledger_.process(sender)",
        "message_on_a_channel_outlives_its_sender_until_the_last_holder_of_the_channel_dies",
        failed("pool->stats().used_bytes == 200"),
    ),
    "a channel in a dropped message keeps its own messages": Mutant(
        "pool/messages.cpp",
        "while (ledger_.drop_messages(is_gone))",
        "if (ledger_.drop_messages(is_gone))",
        "dropping_a_channel_ends_the_channels_that_only_its_messages_hold",
        failed("pool->stats().used_bytes == 0"),
    ),
    "an owner in another pool is always gone": Mutant(
        "pool/messages.cpp",
        " && !other->ledger_.lives(owner)",
        "",
        SOAK,
        r"failed: message.dies_with_sender|shmpool::StaleHandle",
    ),
    "an owner in another pool is never gone": Mutant(
        "pool/messages.cpp",
        "header().has_foreign_owners = true;",
        "header().has_foreign_owners = false;",
        MODEL,
        failed("is_stale(*members_[message.pool][1], message.handle)"),
    ),
    "a fork copies no hold": Mutant(
        "pool/membership.cpp",
        "ledger_.copy_holds(slot_.owner.id, child_slot_.owner.id);",
        "",
        "forked_child_keeps_a_block_that_the_parent_drops",
        failed("filled->intact()"),
    ),
    "a parent lets go of what a child with no slot has inherited": Mutant(
        "pool/membership.cpp",
        "holds_.keep_all();",
        "",
        "child_past_the_process_limit_keeps_its_blocks_and_is_told_why",
        failed("filled->intact()"),
    ),
    "a child that gets its slot late does not enter its holds": Mutant(
        "pool/membership.cpp",
        "for (const BlockId id : holds_.all()) ledger_.hold(taken.owner.id, id);",
        "",
        "fork_goes_on_and_keeps_the_holds_while_another_process_is_stopped_in_the_lock",
        failed("filled->intact()"),
    ),
    "a slot ends with its descriptor": Mutant(
        "pool/membership.cpp",
        "taken.lock.lock_byte(slot);",
        "taken.lock.lock_byte(slot), taken.anchor.reset();",
        "child_that_reuses_the_numbers_of_closed_descriptors_keeps_its_files_and_its_holds",
        failed("pool->stats().live_blocks == 2"),
    ),
    "a reserved slot outlives its descriptor": Mutant(
        "pool/membership.cpp",
        "taken.anchor.reset();",
        "",
        "reserved_slot_and_its_messages_live_by_its_descriptor",
        failed("!pool->process_lives(owner)"),
    ),
    "a process that lost its slot still releases through it": Mutant(
        "pool/block.cpp",
        " || !pool_->has_slot()",
        "",
        "process_that_lost_its_file_lock_and_its_children_keep_off_anothers_hold",
        failed("heirs.intact()"),
    ),
    "a descriptor is closed unchecked": Mutant(
        "os/os.cpp",
        "if (fd_ >= 0 && intact()) close(fd_);",
        "if (fd_ >= 0) close(fd_);",
        "child_that_reuses_the_numbers_of_closed_descriptors_keeps_its_files_and_its_holds",
        failed("pread(fd, "),
    ),
    "a descriptor stays below 3": Mutant(
        "os/os.cpp",
        "if (fd <= STDERR_FILENO) return duplicate(fd);",
        "",
        "pool_takes_no_standard_descriptor_when_those_are_closed",
        failed("closed_here && closed_in_child"),
    ),
    "another release's pool is attached": Mutant(
        "pool/segment.cpp",
        "layout.version != kVersion",
        "false",
        "file_that_is_not_a_pool_of_this_release_is_refused",
        failed('why_foreign(fd).starts_with("the pool has layout version'),
    ),
    "a block for later takes the spare room": Mutant(
        "pool/pool.cpp",
        "take(size, less(most, spare), slow)",
        "take(size, most, slow)",
        MODEL,
        failed("block ? leaves_room"),
    ),
    "memory goes back before it has been idle": Mutant(
        "pool/backing.cpp",
        "slabs[run.offset / kSlab].last_used > since",
        "since == 1",
        "idle_memory_goes_back_early_only_when_memory_is_short",
        failed("pool->stats().reserved_bytes == 8 * kMiB"),
    ),
    "a trim takes a page that a live block touches": Mutant(
        "pool/backing.cpp",
        "round_up(gap.offset, page);",
        "gap.offset / page * page;",
        MODEL,
        r"failed: .*(intact\(\)|reserved_bytes == \(tends)",
    ),
    "a huge page that could not be split is forgotten": Mutant(
        "pool/backing.cpp",
        "punch_holes({.offset = slab, .size = kSlab});",
        "continue;",
        "huge_page_that_could_not_be_split_goes_back_later",
        failed("bytes_in_memory(*pool) == before - kSlab"),
    ),
    "views are compared by whole items": Mutant(
        "views/strided.cpp",
        "std::gcd(std::gcd(unit, view.item_size), view.offset - span.offset)",
        "std::gcd(unit, view.item_size)",
        "views_overlap_when_they_share_a_byte",
        failed("overlap(views, span) =="),
    ),
    "a loan is redeemed while it is in use": Mutant(
        "worker_memory/collate_blocks.cpp",
        "return !find(block.bytes().data()) && (",
        "return (",
        "loan_is_redeemed_only_once_it_is_freed",
        failed("!loan.redeem()"),
    ),
    "a loan is redeemed after a fork": Mutant(
        "worker_memory/collate_blocks.cpp",
        "(!is_private || block.make_shared())",
        "true",
        "loan_that_a_fork_has_seen_is_not_redeemed",
        failed("!loan.redeem()"),
    ),
    "a pause does not wait for the thread": Mutant(
        "pool/housekeeping.cpp",
        "return pauses > 0 && !duty.pool;",
        "return false;",
        "pause_leaves_no_thread_and_the_last_one_to_end_brings_it_back",
        failed("count_threads() == alone"),
    ),
    "a worker's thread stops for a fork": Mutant(
        "pool/housekeeping.cpp",
        "return pauses > 0 && !duty.pool;",
        "return pauses > 0;",
        "workers_thread_goes_on_in_a_pause_and_hears_that_memory_is_short",
        failed("comes_true([] { return chores_done > 0; })"),
    ),
    "a pool with unread messages is let go": Mutant(
        "pool/housekeeping.cpp",
        "if (pool->has_unread_messages()) return;",
        "",
        "deserted_pool_stays_attached_until_its_messages_are_read",
        failed("!attached.expired()"),
    ),
    "a slow huge page does not put the others off": Mutant(
        "pool/backing.cpp",
        "put_off = may_stay_unused &&",
        "put_off = false && may_stay_unused &&",
        "default_size_is_reserved_at_once_but_gets_slow_huge_pages_when_it_is_used",
        failed("slow_huge_pages == 1"),
    ),
    "a slab that was trimmed in part becomes a huge page": Mutant(
        "pool/backing.cpp",
        "covers(slab))",
        "slab.size > 0)",
        "default_size_is_reserved_at_once_but_gets_slow_huge_pages_when_it_is_used",
        failed("slow_huge_pages == 3"),
    ),
    "a death inside the table lock is not repaired": Mutant(
        "pool/locks.h",
        "if (owner_died) header.needs_rebuild = true;",
        "(void)owner_died;",
        "pool_is_repaired_after_a_death_inside_either_lock",
        failed("pool->stats().used_bytes == 200"),
    ),
    "a death inside the growth lock is not repaired": Mutant(
        "pool/locks.h",
        "if (owner_died) pool.backing_.recover();",
        "(void)owner_died;",
        "pool_is_repaired_after_a_death_inside_either_lock",
        failed("pool->stats().reserved_bytes == kMiB"),
    ),
}
