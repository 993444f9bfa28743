// Who holds which block. The truth is the bitmaps and the records of the blocks that they name.
// Every change to it commits with one store, so it is valid whenever a process dies; the heap,
// the free list and the counts are derived, and rebuild() makes them again. No OS calls.
// Locking: the pool's table lock, except for release().
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "heap/heap.h"

namespace shmpool {

using BlockId = uint32_t;
using Row = uint32_t;

inline constexpr Row kMaxProcesses = 1024;
inline constexpr Row kSentRow = kMaxProcesses;         // held by a message not yet read
inline constexpr Row kForeverRow = kMaxProcesses + 1;  // held by a child that could get no row
inline constexpr uint32_t kChunkWords = 64;
inline constexpr uint32_t kChunkBlocks = kChunkWords * 64;
inline constexpr uint32_t kMaxChunks = 1024;

// The blocks of one message: `count` of them, chained from `first`, all stamped with `serial`.
struct Parcel {
  uint64_t serial;
  BlockId first;
  uint32_t count;
};

class Ledger {
 public:
  struct Record {
    Range range;
    uint64_t serial;  // of the message that carried it, 0 before that; never repeats
    BlockId next;     // in that message, or in the free list
    Row sender;
    Heap::Index extent;  // derived
  };
  // The tables grow a chunk at a time.
  struct Chunk {
    std::array<std::array<std::atomic<uint64_t>, kChunkWords>, kForeverRow + 1> held;
    std::array<uint64_t, kChunkWords> allocated;  // derived: held, or not swept yet
    std::array<Record, kChunkBlocks> records;
  };
  struct State {
    uint64_t heap_size;
    uint64_t last_serial;
    uint32_t chunks;
    Row rows;                                                  // no row from here on was ever used
    std::array<std::atomic<uint64_t>, kMaxProcesses> tickets;  // of each row's process; 0 if vacant
    std::array<std::atomic<uint64_t>, kMaxChunks> dirty;       // words in which a bit was cleared
    // Derived:
    Heap::State heap;
    BlockId first_free;
    uint64_t used_bytes, live_blocks;
  };

  Ledger(State& state, Chunk* chunks, Heap::Extent* extents)
      : state_(state), chunks_(chunks), heap_(state.heap, extents) {}

  [[nodiscard]] const Heap& heap() const { return heap_; }
  [[nodiscard]] Range range(BlockId id) const { return record(id).range; }
  [[nodiscard]] bool full() const { return state_.first_free == kNoBlock; }
  // The bytes of live blocks whose message has been read.
  [[nodiscard]] uint64_t received_bytes() const;

  // Takes the next chunk, which must be zeroed memory, into use.
  void add_chunk();
  // Requires !full(), and that the heap has room.
  BlockId allocate(Row row, uint64_t size);
  void release(Row row, BlockId id) noexcept;
  // Frees the blocks that nobody holds any more.
  void sweep();

  Parcel send(Row row, std::span<const BlockId> ids);
  // All of the parcel's blocks, or StaleHandle and none.
  std::vector<BlockId> receive(Row row, Parcel parcel);

  // Returns the row's ticket, which never repeats.
  uint64_t occupy(Row row);
  void copy_holds(Row from, Row to);
  // Drops the holds and the unread messages of a dead process.
  void vacate(Row row);

  void rebuild();
  void check_invariants() const;

 private:
  static constexpr BlockId kNoBlock = UINT32_MAX;

  [[nodiscard]] uint32_t words() const { return state_.chunks * kChunkWords; }
  [[nodiscard]] Record& record(BlockId id) const {
    return chunks_[id / kChunkBlocks].records[id % kChunkBlocks];
  }
  [[nodiscard]] std::atomic<uint64_t>& held(Row row, uint32_t word) const {
    return chunks_[word / kChunkWords].held[row][word % kChunkWords];
  }
  [[nodiscard]] uint64_t& allocated(uint32_t word) const {
    return chunks_[word / kChunkWords].allocated[word % kChunkWords];
  }
  [[nodiscard]] bool holds(Row row, BlockId id) const;
  [[nodiscard]] uint64_t unheld(uint32_t word, uint64_t among) const;
  void recycle(BlockId id);

  State& state_;
  Chunk* chunks_;
  Heap heap_;
};

}  // namespace shmpool
