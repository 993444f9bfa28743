// Guards for the pool's locks. Each repairs what a dead owner left before it lets its holder on.
// Waits are counted and not timed, so that a job which was suspended as a whole does not give up
// on resuming.
#pragma once

#include <cerrno>
#include <chrono>
#include <mutex>
#include <system_error>
#include <thread>

#include "pool/pool.h"

namespace shmpool {

// Held from before a fork until after it, so that no thread gains a hold that the child would
// inherit without a bit of its own.
std::mutex& fork_gate();

// `between` runs after each wait. Returns whether the last owner died holding the lock.
template <typename Between>
bool acquire(os::RobustMutex& mutex, std::chrono::milliseconds patience, Between between) {
  for (auto waits = patience / os::kLockWait; waits > 0; --waits) {
    if (const os::Locked locked = mutex.try_lock(); locked != os::Locked::kNo)
      return locked == os::Locked::kFromDeadOwner;
    between();
  }
  throw std::system_error(ETIMEDOUT, std::generic_category(),
                          "shmpool could not take the pool's lock in " +
                              std::to_string(patience.count() / 1000) +
                              " s. A process is stopped while holding it (SIGSTOP, a debugger);"
                              " continue or end that process");
}

// For a caller that has the fork gate.
class Pool::TableLock {
 public:
  template <typename Between>
  TableLock(Pool& pool, std::chrono::milliseconds patience, Between between) {
    Header& header = pool.header();
    const bool owner_died = acquire(header.table_lock, patience, between);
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
class Pool::LockGuard {
 public:
  explicit LockGuard(Pool& pool)
      : gate_(fork_gate()), table_(pool, std::chrono::seconds(30), [this] { let_others_by(); }) {}

 private:
  // A long wait for one pool must hold up neither a fork nor the use of another pool.
  void let_others_by() {
    gate_.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    gate_.lock();
  }

  std::unique_lock<std::mutex> gate_;
  TableLock table_;
};

class Pool::GrowthLock {
 public:
  explicit GrowthLock(Pool& pool, std::chrono::milliseconds patience = std::chrono::minutes(10)) {
    const bool owner_died = acquire(pool.header().growth_lock, patience, [] {});
    held_ = {pool.header().growth_lock, std::adopt_lock};
    if (owner_died) pool.backing_.recover();
  }

 private:
  std::unique_lock<os::RobustMutex> held_;
};

}  // namespace shmpool
