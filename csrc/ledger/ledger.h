// Who holds which block. The truth is the bitmaps, and the records and claims that they name.
// Every change to it commits with one store, so it is valid whenever a process dies; the heap,
// the free lists and the counts are derived, and rebuild() makes them again. No OS calls.
// Locking: the pool's table lock, except for release().
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "heap/heap.h"

namespace shmpool {

// Names a block, or a channel, which is held in the same way but has no bytes.
using BlockId = uint32_t;
using ClaimId = uint32_t;
// A process's place in the ledger.
using Slot = uint32_t;

inline constexpr Slot kMaxProcesses = 1024;
inline constexpr uint32_t kChunkWords = 64;
inline constexpr uint32_t kChunkBlocks = kChunkWords * 64;
inline constexpr uint32_t kMaxChunks = 1024;

// What keeps an unread message alive: a process's slot, or a channel of this or another pool.
struct Owner {
  enum class Kind : uint32_t { kProcess, kChannel };  // NOLINT(performance-enum-size): no padding

  uint64_t pool_id;
  uint64_t serial;
  uint32_t id;
  Kind kind;
  auto operator<=>(const Owner&) const = default;
};

// The claims of one message: `count` of them, chained from `first`, all stamped with `serial`.
struct Handle {
  uint64_t pool_id;
  uint64_t serial;
  ClaimId first;
  uint32_t count;
};

class Ledger {
 public:
  using Bitmap = std::array<std::atomic<uint64_t>, kChunkWords>;

  struct Record {
    Range range;
    uint64_t serial;               // of a channel; 0 for a block
    std::optional<Slot> receiver;  // the latest; only for telling who has filled the pool
    // Derived:
    BlockId next_free;
    Heap::Index extent;
    uint32_t claims;
  };
  // A message's hold on one block.
  struct Claim {
    uint64_t serial;
    Owner owner;
    BlockId block;
    ClaimId next;  // in the message, or in the free list
  };
  // The tables grow a chunk at a time.
  struct Chunk {
    std::array<Bitmap, kMaxProcesses> held;
    Bitmap claimed;
    std::array<uint64_t, kChunkWords> allocated;  // derived: held, claimed, or not freed yet
    std::array<Record, kChunkBlocks> records;
    std::array<Claim, kChunkBlocks> claims;
  };
  struct State {
    uint64_t pool_id, heap_size, page_size;
    uint64_t last_serial;  // serials never repeat
    uint32_t chunks;
    std::atomic<Slot> slots;                                   // none from here on was ever used
    std::array<std::atomic<uint64_t>, kMaxProcesses> serials;  // of each slot; 0 if it is vacant
    std::array<std::atomic<uint64_t>, kMaxChunks> dirty;       // words in which a hold has ended
    // Derived:
    Heap::State heap;
    BlockId first_free;
    ClaimId first_free_claim;
    uint64_t used_bytes, live_blocks, live_claims;
  };

  explicit Ledger(State& state) : state_(state) {}

  // Says where this process sees the tables. Chunks must stay accessible at their earlier addresses
  // too, for the calls that take no lock.
  void locate(Chunk* chunks, Heap::Extent* extents) {
    chunks_ = chunks;
    extents_ = extents;
  }

  [[nodiscard]] Heap heap() const { return {state_.heap, extents_, state_.page_size}; }
  [[nodiscard]] Range range(BlockId id) const { return record(id).range; }
  [[nodiscard]] bool full() const { return state_.first_free == kNone; }
  [[nodiscard]] uint64_t free_claims() const { return (words() * 64ULL) - state_.live_claims; }
  // The bytes of received blocks that `slot`, their latest receiver or a message still holds. What
  // only a forked child has inherited is left out, since the program cannot let go of that.
  [[nodiscard]] uint64_t received_bytes(Slot slot) const;

  // Takes the next chunk, which must be zeroed memory, into use.
  void add_chunk();
  // Requires !full(), and that the heap has room. A size of 0 makes a channel.
  BlockId allocate(Slot slot, uint64_t size);
  // For a block that is known to be live.
  void hold(Slot slot, BlockId id);
  void release(Slot slot, BlockId id) noexcept;
  // Frees the blocks and channels that nobody holds any more.
  void free_unheld();

  // Requires enough free claims, and that the caller holds the blocks.
  Handle send(std::span<const BlockId> ids, const Owner& owner);
  // The blocks of an unread message, or StaleHandle.
  [[nodiscard]] std::vector<BlockId> blocks_of(const Handle& handle) const;
  // Passes the message's holds on to `slot`. Requires that blocks_of() accepts the handle.
  void receive(Slot slot, const Handle& handle);
  // Ends the messages whose owner `is_gone`, and returns whether there were any.
  bool drop_messages(const std::function<bool(const Owner&)>& is_gone);

  [[nodiscard]] Owner process(Slot slot) const;
  [[nodiscard]] Owner channel(BlockId id) const;
  // For an owner in this pool.
  [[nodiscard]] bool lives(const Owner& owner) const;
  // Whether a message, or a slot that `is_alive`, holds this block or channel.
  [[nodiscard]] bool is_held(BlockId id, const std::function<bool(Slot)>& is_alive) const;

  void occupy(Slot slot);
  void copy_holds(Slot from, Slot to);
  // Drops the holds of a dead process.
  void vacate(Slot slot);

  void rebuild();
  void check_invariants() const;

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  [[nodiscard]] uint32_t words() const { return state_.chunks * kChunkWords; }
  [[nodiscard]] Chunk& chunk(uint32_t number) const {
    return chunks_.load(std::memory_order_acquire)[number];
  }
  [[nodiscard]] Record& record(BlockId id) const {
    return chunk(id / kChunkBlocks).records[id % kChunkBlocks];
  }
  [[nodiscard]] Claim& claim(ClaimId id) const {
    return chunk(id / kChunkBlocks).claims[id % kChunkBlocks];
  }
  [[nodiscard]] std::atomic<uint64_t>& held(Slot slot, uint32_t word) const {
    return chunk(word / kChunkWords).held[slot][word % kChunkWords];
  }
  [[nodiscard]] std::atomic<uint64_t>& claimed(uint32_t word) const {
    return chunk(word / kChunkWords).claimed[word % kChunkWords];
  }
  [[nodiscard]] uint64_t& allocated(uint32_t word) const {
    return chunk(word / kChunkWords).allocated[word % kChunkWords];
  }
  [[nodiscard]] uint64_t unheld(uint32_t word, uint64_t among) const;
  void mark_dirty(BlockId id) noexcept;
  void recycle(BlockId id);
  void recycle_claim(ClaimId id);
  void drop_claim(ClaimId id);

  State& state_;
  std::atomic<Chunk*> chunks_ = nullptr;
  Heap::Extent* extents_ = nullptr;
};

// Visits the number of every bit set in `bits`, which is word `word` of a bitmap.
template <typename Visit>
void for_each_bit(uint32_t word, uint64_t bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit((word * 64) + std::countr_zero(bits));
}

}  // namespace shmpool
