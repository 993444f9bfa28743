// One process's membership of a pool: its slot in the ledger, its blocks and messages, and what
// happens to them at a fork and when another member dies.
// Locking, outermost first: the growth lock, this process's fork gate, the table lock, and
// holds_mutex(). Nothing under them calls back into the program, or takes another pool's lock.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ledger/ledger.h"
#include "limits/headroom.h"
#include "pool/backing.h"
#include "pool/block.h"
#include "pool/local_holds.h"
#include "pool/segment.h"

namespace shmpool {

struct Sizes {
  uint64_t size;
  std::optional<uint64_t> max_size;
  bool is_default = false;  // then `size` shrinks to fit ulimit -f and the headroom
};

struct Stats {
  uint64_t reserved_bytes, used_bytes, peak_used_bytes, live_blocks, allocations;
};

// Runs the part of a call that can take long. The bindings let other threads run meanwhile.
using Runner = void (*)(const std::function<void()>&);
inline void run_here(const std::function<void()>& action) { action(); }

class Pool : public std::enable_shared_from_this<Pool> {
 public:
  // A slot, and the descriptor whose lock on that byte of the file shows that its process lives.
  struct ProcessSlot {
    os::File lock;
    // The same description, mapped: a child that closes all its descriptors keeps its holds.
    std::unique_ptr<os::Mapping> anchor;
    Owner owner{};  // its serial is 0 if the slot is not this process's own
  };

  static std::shared_ptr<Pool> create(const Headroom& headroom, Sizes sizes,
                                      const PoolOptions& options);
  static std::shared_ptr<Pool> attach(const Headroom& headroom, os::File file);
  // The pools of this process, and the one among them that has this id, if any.
  static std::vector<std::shared_ptr<Pool>> all();
  static std::shared_ptr<Pool> find(uint64_t id);
  ~Pool();

  [[nodiscard]] const os::File& file() const { return segment_.file(); }
  [[nodiscard]] uint64_t id() const { return segment_.layout().pool_id; }
  [[nodiscard]] const Headroom& headroom() const { return headroom_; }
  [[nodiscard]] Header& header() const { return segment_.header(); }

  // Never waits for room: frees unheld blocks, reaps the dead, grows, and then throws Shortage.
  Block allocate(uint64_t size, Runner slow = run_here);
  // For a block that is not needed yet: nothing, unless `spare` more bytes would fit after it.
  std::optional<Block> allocate_ahead(uint64_t size, uint64_t spare, Runner slow = run_here);

  // Changes nothing if it throws.
  void resize(Sizes sizes);
  void trim();
  // Gives back the memory above `size` that has been idle for long, or at all if memory is short.
  void release_idle();
  Stats stats();
  uint64_t received_bytes();
  void check_invariants();

  // Defined in messages.cpp.
  Block open_channel();
  Owner owner_of(const Block& channel);
  // Whether a message for this channel has a reader: somebody holds it, and has a slot to do so.
  bool has_reader(const Owner& channel);
  // The message holds its blocks until it is received, or until `owner` is gone. That is this
  // process unless it is given.
  Handle send(std::span<const Block* const> blocks, std::optional<Owner> owner = {});
  // If the blocks cannot be mapped, this throws and the message is gone.
  std::vector<Block> receive(const Handle& handle);
  // Ends the unread messages of an owner that lives on.
  void discard_messages(const Owner& owner);
  // Takes back what dead processes held, and the messages that nobody can read any more.
  void reap();
  // Those of `owner`, if it is given.
  bool has_unread_messages(std::optional<Owner> owner = {});

  // Defined in membership.cpp.
  Owner this_process();
  // Takes no lock, so it works while another process is stopped inside one.
  [[nodiscard]] bool process_lives(const Owner& process) const;
  // A slot that lives by its descriptor alone, to own the messages for a child yet to be spawned.
  ProcessSlot reserve_slot();

 private:
  friend class Block;
  class TableLock;
  class GrowthLock;
  class LockGuard;

  template <typename... Source>
  explicit Pool(Headroom headroom, Source&&... source)
      : headroom_(std::move(headroom)), segment_(std::forward<Source>(source)...) {}

  std::optional<Block> take(uint64_t size, uint64_t most_used, Runner slow);
  Block hold(BlockId id);
  void map(Block& block);
  void close_idle_windows();
  void add_chunk();
  void count_allocation();
  void grow(Range range);
  void back(Range range, bool with_own_gaps);
  [[nodiscard]] uint64_t floor() const;
  void shrink(uint64_t target, bool all_or_nothing, uint64_t idle_since = UINT64_MAX);

  void reap_here();

  void join();
  [[nodiscard]] bool has_slot() const;
  Slot slot();
  ProcessSlot take_slot();
  void prepare_child() noexcept;
  void become_child() noexcept;

  Headroom headroom_;
  Segment segment_;
  Ledger& ledger_ = segment_.ledger();
  Backing backing_{segment_, headroom_};
  LocalHolds holds_{segment_};
  ProcessSlot slot_, child_slot_;
  // How large memory would let the pool be, and when that was last looked up.
  std::atomic<uint64_t> ceiling_ = 0, ceiling_time_ = 0;
};

}  // namespace shmpool
