// Guards for the pool's locks. Each repairs what a dead owner left before it lets its holder on.
#pragma once

#include <chrono>
#include <mutex>

#include "pool/pool.h"

namespace shmpool {

// Held from before a fork until after it, so that no thread gains a hold that the child would
// inherit without a bit of its own.
std::mutex& fork_gate();

class Pool::TableLock {
 public:
  explicit TableLock(Pool& pool) {
    Header& header = pool.header();
    const bool owner_died = header.table_lock.lock(std::chrono::seconds(30));
    held_ = {header.table_lock, std::adopt_lock};
    // A flag, so that the next owner tries again if this one fails to finish.
    if (owner_died) header.needs_rebuild = true;
    pool.segment_.expose();
    if (header.needs_rebuild) {
      pool.ledger_.rebuild();
      pool.ledger_.check_invariants();
      header.needs_rebuild = false;
    }
  }

 private:
  std::unique_lock<os::RobustMutex> held_;
};

// The gate and the table lock: how everything but a fork handler gets at the tables.
class Pool::Turn {
 public:
  explicit Turn(Pool& pool) : gate_(fork_gate()), table_(pool) {}

 private:
  std::scoped_lock<std::mutex> gate_;
  TableLock table_;
};

class Pool::GrowthLock {
 public:
  explicit GrowthLock(Pool& pool) {
    const bool owner_died = pool.header().growth_lock.lock(std::chrono::minutes(10));
    held_ = {pool.header().growth_lock, std::adopt_lock};
    if (owner_died) pool.backing_.recover();
  }

 private:
  std::unique_lock<os::RobustMutex> held_;
};

}  // namespace shmpool
