#include "ledger/ledger.h"

#include <algorithm>
#include <utility>

#include "os/errors.h"

namespace shmpool {
namespace {

static_assert(std::atomic<uint64_t>::is_always_lock_free, "atomics must work across processes");

constexpr uint64_t kAll = ~uint64_t{0};

constexpr uint64_t bit(uint32_t number) { return uint64_t{1} << (number % 64); }

}  // namespace

// Holds are gained only under the lock, which the caller has. A racing release can only make this
// miss a free block, and that release marks the word dirty again.
uint64_t Ledger::unheld(uint32_t word, uint64_t among) const {
  for (Slot slot = 0; slot < state_.slots && among != 0; ++slot) among &= ~held(slot, word);
  for_each_bit(word, among, [&](BlockId id) {
    if (record(id).claims > 0) among &= ~bit(id);
  });
  return among;
}

void Ledger::mark_dirty(BlockId id) noexcept { state_.dirty[id / kChunkBlocks] |= bit(id / 64); }

void Ledger::recycle(BlockId id) {
  record(id).next_free = state_.first_free;
  state_.first_free = id;
}

void Ledger::recycle_claim(ClaimId id) {
  claim(id).next = state_.first_free_claim;
  state_.first_free_claim = id;
}

uint64_t Ledger::received_bytes(Slot slot) const {
  uint64_t total = 0;
  for (uint32_t word = 0; word < words(); ++word) {
    for_each_bit(word, allocated(word), [&](BlockId id) {
      const Record& found = record(id);
      if (!found.receiver) return;
      const uint64_t holds = held(slot, word) | held(*found.receiver, word);
      if ((holds & bit(id)) != 0 || found.claims > 0) total += found.range.size;
    });
  }
  return total;
}

void Ledger::add_chunk() {
  const uint32_t first = state_.chunks++ * kChunkBlocks;
  for (uint32_t id = first + kChunkBlocks; id-- > first;) {
    recycle(id);
    recycle_claim(id);
  }
}

BlockId Ledger::allocate(Slot slot, uint64_t size) {
  const BlockId id = state_.first_free;
  Record& fresh = record(id);
  state_.first_free = fresh.next_free;
  fresh = {};
  if (size == 0) {
    fresh.serial = ++state_.last_serial;
  } else {
    fresh.extent = heap().allocate(size);
    fresh.range = {.offset = heap().range(fresh.extent).offset, .size = size};
    state_.used_bytes += size;
    ++state_.live_blocks;
  }
  allocated(id / 64) |= bit(id);
  hold(slot, id);
  return id;
}

void Ledger::hold(Slot slot, BlockId id) { held(slot, id / 64) |= bit(id); }

void Ledger::release(Slot slot, BlockId id) noexcept {
  held(slot, id / 64) &= ~bit(id);
  mark_dirty(id);
}

void Ledger::free_unheld() {
  for (uint32_t chunk = 0; chunk < state_.chunks; ++chunk) {
    if (state_.dirty[chunk] == 0) continue;
    for_each_bit(chunk, state_.dirty[chunk].exchange(0), [&](uint32_t word) {
      for_each_bit(word, unheld(word, allocated(word)), [&](BlockId id) {
        if (range(id).size > 0) {
          heap().free(record(id).extent);
          state_.used_bytes -= range(id).size;
          --state_.live_blocks;
        }
        allocated(word) &= ~bit(id);
        recycle(id);
      });
    });
  }
}

Handle Ledger::send(std::span<const BlockId> ids, const Owner& owner) {
  Handle handle{
      .pool_id = state_.pool_id, .serial = ++state_.last_serial, .first = kNone, .count = 0};
  for (auto position = ids.size(); position-- > 0; ++handle.count) {
    const ClaimId id = state_.first_free_claim;
    state_.first_free_claim = claim(id).next;
    claim(id) = {
        .serial = handle.serial, .owner = owner, .block = ids[position], .next = handle.first};
    ++record(ids[position]).claims;
    ++state_.live_claims;
    claimed(id / 64) |= bit(id);
    handle.first = id;
  }
  return handle;
}

std::vector<BlockId> Ledger::blocks_of(const Handle& handle) const {
  if (handle.pool_id != state_.pool_id) throw StaleHandle();
  std::vector<BlockId> ids;
  for (ClaimId id = handle.first; ids.size() < handle.count; id = claim(id).next) {
    if (id / 64 >= words() || (claimed(id / 64) & bit(id)) == 0) throw StaleHandle();
    if (claim(id).serial != handle.serial) throw StaleHandle();
    ids.push_back(claim(id).block);
  }
  return ids;
}

void Ledger::receive(Slot slot, const Handle& handle) {
  ClaimId next = handle.first;
  for (uint32_t left = handle.count; left > 0; --left) {
    const ClaimId id = std::exchange(next, claim(next).next);
    hold(slot, claim(id).block);
    record(claim(id).block).receiver = slot;
    drop_claim(id);
  }
}

void Ledger::drop_claim(ClaimId id) {
  claimed(id / 64) &= ~bit(id);
  --record(claim(id).block).claims;
  --state_.live_claims;
  mark_dirty(claim(id).block);
  recycle_claim(id);
}

bool Ledger::drop_messages(const std::function<bool(const Owner&)>& is_gone) {
  const uint64_t before = state_.live_claims;
  for (uint32_t word = 0; word < words() && state_.live_claims > 0; ++word) {
    for_each_bit(word, claimed(word), [&](ClaimId id) {
      if (is_gone(claim(id).owner)) drop_claim(id);
    });
  }
  return state_.live_claims < before;
}

Owner Ledger::process(Slot slot) const {
  return {.pool_id = state_.pool_id,
          .serial = state_.serials[slot],
          .id = slot,
          .kind = Owner::Kind::kProcess};
}

Owner Ledger::channel(BlockId id) const {
  return {.pool_id = state_.pool_id,
          .serial = record(id).serial,
          .id = id,
          .kind = Owner::Kind::kChannel};
}

bool Ledger::lives(const Owner& owner) const {
  if (owner.kind == Owner::Kind::kProcess)
    return owner.id < kMaxProcesses && process(owner.id) == owner;
  return owner.id / 64 < words() && (allocated(owner.id / 64) & bit(owner.id)) != 0 &&
         channel(owner.id) == owner;
}

bool Ledger::is_held(BlockId id, const std::function<bool(Slot)>& is_alive) const {
  for (Slot slot = 0; slot < state_.slots; ++slot) {
    if ((held(slot, id / 64) & bit(id)) != 0 && is_alive(slot)) return true;
  }
  return record(id).claims > 0;
}

void Ledger::occupy(Slot slot) {
  state_.slots = std::max(state_.slots.load(), slot + 1);
  state_.serials[slot] = ++state_.last_serial;
}

void Ledger::copy_holds(Slot from, Slot to) {
  for (uint32_t word = 0; word < words(); ++word) {
    if (const uint64_t bits = held(from, word); bits != 0) held(to, word) |= bits;
  }
}

void Ledger::vacate(Slot slot) {
  for (uint32_t word = 0; word < words(); ++word) {
    if (held(slot, word) != 0) held(slot, word) = 0;
  }
  // Every word, because the process may have died between the two steps of a release.
  for (uint32_t chunk = 0; chunk < state_.chunks; ++chunk) state_.dirty[chunk] = kAll;
  state_.serials[slot] = 0;
}

void Ledger::rebuild() {
  state_.first_free = state_.first_free_claim = kNone;
  state_.live_claims = state_.used_bytes = 0;
  for (BlockId id = 0; id < words() * 64; ++id) record(id).claims = 0;
  for (uint32_t word = words(); word-- > 0;) {
    for_each_bit(word, ~claimed(word), [&](ClaimId id) { recycle_claim(id); });
    for_each_bit(word, claimed(word), [&](ClaimId id) { ++record(claim(id).block).claims; });
    state_.live_claims += std::popcount(claimed(word).load());
  }
  std::vector<BlockId> live;
  for (uint32_t word = words(); word-- > 0;) {
    allocated(word) = ~unheld(word, kAll);
    for_each_bit(word, ~allocated(word), [&](BlockId id) { recycle(id); });
    for_each_bit(word, allocated(word), [&](BlockId id) {
      if (range(id).size > 0) live.push_back(id);
    });
  }
  std::ranges::sort(live, {}, [&](BlockId id) { return range(id).offset; });
  std::vector<Range> ranges(live.size());
  std::ranges::transform(live, ranges.begin(), [&](BlockId id) { return range(id); });
  const auto extents = heap().rebuild(state_.heap_size, ranges);
  state_.live_blocks = live.size();
  for (size_t position = 0; position < live.size(); ++position) {
    record(live[position]).extent = extents[position];
    state_.used_bytes += ranges[position].size;
  }
}

void Ledger::check_invariants() const {
  std::vector<uint32_t> claims_on(words() * 64ULL);
  uint64_t claims = 0;
  for (uint32_t word = 0; word < words(); ++word) {
    for_each_bit(word, claimed(word), [&](ClaimId id) {
      ++claims_on.at(claim(id).block);
      ++claims;
    });
  }
  invariant(claims == state_.live_claims, "the claims add up");
  for (ClaimId id = state_.first_free_claim; id != kNone; id = claim(id).next, ++claims) {
    invariant((claimed(id / 64) & bit(id)) == 0, "the free list holds no live claim");
  }
  invariant(claims == claims_on.size(), "no claim is lost");
  for (BlockId id = 0; id < claims_on.size(); ++id) {
    invariant(record(id).claims == claims_on[id], "a block knows how many messages hold it");
  }

  uint64_t ids = 0;
  uint64_t blocks = 0;
  uint64_t bytes = 0;
  for (uint32_t word = 0; word < words(); ++word) {
    invariant(unheld(word, ~allocated(word)) == ~allocated(word), "a held block is allocated");
    for_each_bit(word, allocated(word), [&](BlockId id) {
      ++ids;
      invariant((range(id).size == 0) == (record(id).serial != 0), "only a channel has no bytes");
      if (range(id).size == 0) return;
      const Range padded{.offset = range(id).offset, .size = heap().padded(range(id).size)};
      invariant(heap().range(record(id).extent) == padded, "a block fills its extent");
      ++blocks;
      bytes += range(id).size;
    });
  }
  invariant(blocks == state_.live_blocks && bytes == state_.used_bytes, "the counts add up");
  invariant(heap().check_invariants(state_.heap_size) == blocks, "every extent has its block");
  for (BlockId id = state_.first_free; id != kNone; id = record(id).next_free, ++ids) {
    invariant((allocated(id / 64) & bit(id)) == 0, "the free list holds no allocated block");
  }
  invariant(ids == claims_on.size(), "no id is lost");
}

}  // namespace shmpool
