// This process's hold on a block or a channel. Copies share the hold, which ends with the last of
// them. A forked child's copies are a hold of its own.
// Locking: none of the caller's. Copying and dropping take holds_mutex() and no shared lock, so a
// finalizer can drop a Block on any thread, at any moment.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "ledger/ledger.h"

namespace shmpool {

class Pool;

class Block {
 public:
  Block(const Block& other);
  Block(Block&&) noexcept = default;
  Block& operator=(const Block&) = delete;
  ~Block();

  [[nodiscard]] const std::shared_ptr<Pool>& pool() const { return pool_; }
  [[nodiscard]] BlockId id() const { return id_; }
  [[nodiscard]] Range range() const { return range_; }  // in the payload
  [[nodiscard]] std::span<std::byte> bytes() const { return {data_, range_.size}; }

  // From now on, no write to it crosses a fork. For the only holder of a large block.
  void make_private() const;
  // Undoes that, so that it can be sent. False if it was not private, or a fork has come between.
  [[nodiscard]] bool make_shared() const;

 private:
  friend class Pool;
  Block(std::shared_ptr<Pool> pool, BlockId id, Range range);

  std::shared_ptr<Pool> pool_;
  Range range_;
  std::byte* data_ = nullptr;  // set by Pool::map(); a channel has none
  BlockId id_;
};

}  // namespace shmpool
