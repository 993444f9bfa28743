// One process's membership of a pool: its row in the ledger, its blocks, and what happens to
// them at a fork and when another member dies.
// Locking, outermost first: the growth lock, this process's fork gate, the table lock. Nothing
// under them calls back into the program. Dropping a Block takes none, or the gate if it is
// private.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ledger/ledger.h"
#include "limits/headroom.h"
#include "pool/backing.h"
#include "pool/private_pages.h"
#include "pool/segment.h"

namespace shmpool {

class Pool;

// This process's hold on a range of the pool. A forked child's copy is a hold of its own.
class Block {
 public:
  Block(Block&&) noexcept = default;
  ~Block();

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  // From now on, no write to the whole pages of bytes() crosses a fork. For the only holder.
  void make_private();

 private:
  friend class Pool;
  Block(std::shared_ptr<Pool> pool, BlockId id, std::span<std::byte> bytes, bool unsent)
      : pool_(std::move(pool)), bytes_(bytes), id_(id), unsent_(unsent) {}

  std::shared_ptr<Pool> pool_;
  std::span<std::byte> bytes_;
  BlockId id_;
  bool unsent_;
  bool private_ = false;
};

// Holds the blocks of one message until it is received or its sender exits.
struct Handle {
  uint64_t pool_id;
  Parcel parcel;
};

struct Sizes {
  uint64_t size;
  std::optional<uint64_t> max_size;
};

struct Stats {
  uint64_t reserved_bytes, used_bytes, peak_used_bytes, live_blocks, allocations;
};

class Pool : public std::enable_shared_from_this<Pool> {
 public:
  static std::shared_ptr<Pool> create(const Headroom& headroom, Sizes sizes,
                                      const std::optional<std::string>& directory);
  // Joins the pool behind another process's fd(), which stays the caller's to close.
  static std::shared_ptr<Pool> attach(const Headroom& headroom, int fd);
  ~Pool();

  [[nodiscard]] int fd() const { return segment_.file().fd(); }

  // Never waits for room: sweeps, reaps the dead, grows, and then throws Shortage.
  Block allocate(uint64_t size);
  // A block can be sent once, through the pool that it was allocated from.
  [[nodiscard]] bool can_send(const Block& block) const;
  Handle send(std::span<Block* const> blocks);
  std::vector<Block> receive(Handle handle);

  // Changes nothing if it throws.
  void resize(Sizes sizes);
  void trim();
  Stats stats();
  uint64_t received_bytes();
  void check_invariants();

 private:
  friend class Block;
  class TableLock;
  class GrowthLock;
  class Turn;

  // A row, and the descriptor whose lock on that byte of the file shows that its process lives.
  struct Seat {
    os::File lifeline;
    Row row = 0;
    uint64_t ticket = 0;         // 0 if there is no row
    std::exception_ptr refusal;  // why not
  };

  template <typename... Source>
  explicit Pool(Headroom headroom, const Source&... source)
      : headroom_(std::move(headroom)), segment_(source...) {}

  [[nodiscard]] Header& header() const { return segment_.header(); }
  Block adopt(BlockId id, bool unsent);
  void count_allocation();
  void grow(Range range);
  void shrink(uint64_t target, bool all_or_nothing);

  // Defined in membership.cpp.
  void join();
  [[nodiscard]] bool seated() const;
  [[nodiscard]] Row row() const;
  Seat take_seat();
  void reap();
  void seat_child() noexcept;

  Headroom headroom_;
  Segment segment_;
  Ledger ledger_ = segment_.ledger();
  Backing backing_{segment_, headroom_};
  PrivatePages private_pages_{segment_};
  Seat seat_, child_seat_;
};

}  // namespace shmpool
