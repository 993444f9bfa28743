#include "ledger/ledger.h"

#include <algorithm>
#include <bit>

#include "os/errors.h"

namespace shmpool {
namespace {

static_assert(std::atomic<uint64_t>::is_always_lock_free, "atomics must work across processes");

constexpr uint64_t kAll = ~uint64_t{0};

constexpr uint64_t bit(uint32_t number) { return uint64_t{1} << (number % 64); }

// Visits the number of every bit set in `bits`, which is word `word` of a bitmap.
template <typename Visit>
void for_each_bit(uint32_t word, uint64_t bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit((word * 64) + std::countr_zero(bits));
}

}  // namespace

bool Ledger::holds(Row row, BlockId id) const { return (held(row, id / 64) & bit(id)) != 0; }

// Bits are set only under the lock, which the caller has. A racing release can only make this
// miss a free block, and that release marks the word dirty again.
uint64_t Ledger::unheld(uint32_t word, uint64_t among) const {
  among &= ~(held(kSentRow, word) | held(kForeverRow, word));
  for (Row row = 0; row < state_.rows && among != 0; ++row) among &= ~held(row, word);
  return among;
}

void Ledger::recycle(BlockId id) {
  record(id).next = state_.first_free;
  state_.first_free = id;
}

uint64_t Ledger::received_bytes() const {
  uint64_t total = 0;
  for (uint32_t word = 0; word < words(); ++word) {
    for_each_bit(word, allocated(word) & ~held(kSentRow, word), [&](BlockId id) {
      if (record(id).serial != 0) total += range(id).size;
    });
  }
  return total;
}

void Ledger::add_chunk() {
  const BlockId first = state_.chunks++ * kChunkBlocks;
  for (BlockId id = first + kChunkBlocks; id-- > first;) recycle(id);
}

BlockId Ledger::allocate(Row row, uint64_t size) {
  const BlockId id = state_.first_free;
  state_.first_free = record(id).next;
  const Heap::Index extent = heap_.allocate(size);
  record(id) = {.range = {.offset = heap_.range(extent).offset, .size = size},
                .serial = 0,
                .next = kNoBlock,
                .sender = row,
                .extent = extent};
  allocated(id / 64) |= bit(id);
  state_.used_bytes += size;
  ++state_.live_blocks;
  held(row, id / 64) |= bit(id);
  return id;
}

void Ledger::release(Row row, BlockId id) noexcept {
  held(row, id / 64) &= ~bit(id);
  state_.dirty[id / kChunkBlocks] |= bit(id / 64);
}

void Ledger::sweep() {
  for (uint32_t chunk = 0; chunk < state_.chunks; ++chunk) {
    if (state_.dirty[chunk] == 0) continue;
    for_each_bit(chunk, state_.dirty[chunk].exchange(0), [&](uint32_t word) {
      for_each_bit(word, unheld(word, allocated(word)), [&](BlockId id) {
        heap_.free(record(id).extent);
        allocated(word) &= ~bit(id);
        state_.used_bytes -= range(id).size;
        --state_.live_blocks;
        recycle(id);
      });
    });
  }
}

Parcel Ledger::send(Row row, std::span<const BlockId> ids) {
  Parcel parcel{.serial = ++state_.last_serial, .first = kNoBlock, .count = 0};
  for (auto position = ids.size(); position-- > 0; ++parcel.count) {
    const BlockId id = ids[position];
    invariant(holds(row, id) && record(id).serial == 0, "a block is sent once, by its holder");
    record(id).serial = parcel.serial;
    record(id).sender = row;
    record(id).next = parcel.first;
    parcel.first = id;
    held(kSentRow, id / 64) |= bit(id);
  }
  return parcel;
}

std::vector<BlockId> Ledger::receive(Row row, Parcel parcel) {
  std::vector<BlockId> ids;
  for (BlockId id = parcel.first; ids.size() < parcel.count; id = record(id).next) {
    if (id / 64 >= words() || !holds(kSentRow, id)) throw StaleHandle();
    if (record(id).serial != parcel.serial) throw StaleHandle();
    invariant(!holds(row, id), "a process holds a block once");
    ids.push_back(id);
  }
  for (const BlockId id : ids) {
    held(row, id / 64) |= bit(id);
    held(kSentRow, id / 64) &= ~bit(id);
  }
  return ids;
}

uint64_t Ledger::occupy(Row row) {
  state_.rows = std::max(state_.rows, row + 1);
  return state_.tickets[row] = ++state_.last_serial;
}

void Ledger::copy_holds(Row from, Row to) {
  for (uint32_t word = 0; word < words(); ++word) {
    if (const uint64_t bits = held(from, word); bits != 0) held(to, word) |= bits;
  }
}

void Ledger::vacate(Row row) {
  for (uint32_t word = 0; word < words(); ++word) {
    if (held(row, word) != 0) held(row, word) = 0;
    for_each_bit(word, held(kSentRow, word), [&](BlockId id) {
      if (record(id).sender == row) held(kSentRow, word) &= ~bit(id);
    });
  }
  // Every word, because the process may have died between the two steps of a release.
  for (uint32_t chunk = 0; chunk < state_.chunks; ++chunk) state_.dirty[chunk] = kAll;
  state_.tickets[row] = 0;
}

void Ledger::rebuild() {
  std::vector<BlockId> live;
  state_.first_free = kNoBlock;
  for (uint32_t word = words(); word-- > 0;) {
    allocated(word) = ~unheld(word, kAll);
    for_each_bit(word, allocated(word), [&](BlockId id) { live.push_back(id); });
    for_each_bit(word, ~allocated(word), [&](BlockId id) { recycle(id); });
  }
  std::ranges::sort(live, {}, [&](BlockId id) { return range(id).offset; });
  std::vector<Range> ranges(live.size());
  std::ranges::transform(live, ranges.begin(), [&](BlockId id) { return range(id); });
  const auto extents = heap_.rebuild(state_.heap_size, ranges);
  state_.live_blocks = live.size();
  state_.used_bytes = 0;
  for (size_t position = 0; position < live.size(); ++position) {
    record(live[position]).extent = extents[position];
    state_.used_bytes += ranges[position].size;
  }
}

void Ledger::check_invariants() const {
  uint64_t blocks = 0;
  uint64_t bytes = 0;
  for (uint32_t word = 0; word < words(); ++word) {
    invariant(unheld(word, ~allocated(word)) == ~allocated(word), "a held block is allocated");
    for_each_bit(word, allocated(word), [&](BlockId id) {
      const Range padded{.offset = range(id).offset,
                         .size = round_up(range(id).size, Heap::kAlignment)};
      invariant(heap_.range(record(id).extent) == padded, "a block fills its extent");
      ++blocks;
      bytes += range(id).size;
    });
  }
  invariant(blocks == state_.live_blocks && bytes == state_.used_bytes, "the counts add up");
  invariant(heap_.check_invariants(state_.heap_size) == blocks, "every extent has its block");
  for (BlockId id = state_.first_free; id != kNoBlock; id = record(id).next, ++blocks) {
    invariant((allocated(id / 64) & bit(id)) == 0, "the free list holds no allocated block");
  }
  invariant(blocks == uint64_t{words()} * 64, "no id is lost");
}

}  // namespace shmpool
