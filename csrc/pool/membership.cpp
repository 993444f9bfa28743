// How a process gets a row, passes its holds to a forked child, and is found dead. Liveness is a
// file lock and not a pid, since pids are reused.
// Locking: as in pool.h.
#include <chrono>
#include <set>
#include <stdexcept>
#include <thread>
#include <utility>

#include "os/errors.h"
#include "pool/locks.h"
#include "pool/pool.h"

namespace shmpool {
namespace {

// Guarded by the fork gate. Never destroyed, because a Block can outlive static objects.
std::set<Pool*>& joined_pools() {
  static auto* const pools = new std::set<Pool*>;
  return *pools;
}

}  // namespace

std::mutex& fork_gate() {
  static auto* const gate = new std::mutex;
  return *gate;
}

void Pool::join() {
  const auto before_fork = [] {
    fork_gate().lock();
    for (Pool* pool : joined_pools()) {
      pool->private_pages_.before_fork();
      pool->seat_child();
    }
  };
  const auto in_parent = [] {
    for (Pool* pool : joined_pools()) pool->child_seat_ = {};
    fork_gate().unlock();
  };
  const auto in_child = [] {
    for (Pool* pool : joined_pools()) {
      pool->private_pages_.in_child();
      pool->seat_ = std::exchange(pool->child_seat_, {});
      pool->segment_.forget_warmth();
    }
    fork_gate().unlock();
  };
  [[maybe_unused]] static const bool registered =
      (os::on_fork(before_fork, in_parent, in_child), true);

  const Turn turn(*this);
  seat_ = take_seat();
  joined_pools().insert(this);
}

Pool::~Pool() {
  const std::scoped_lock gate(fork_gate());
  joined_pools().erase(this);
}

// A process that closed its lifeline is taken for dead, and must keep off the row's next owner.
bool Pool::seated() const {
  return seat_.ticket != 0 && header().ledger.tickets[seat_.row] == seat_.ticket;
}

Row Pool::row() const {
  if (seated()) return seat_.row;
  if (seat_.refusal) std::rethrow_exception(seat_.refusal);
  throw std::runtime_error(
      "this process closed shmpool's file descriptors, so the pool took its blocks back;"
      " clone the batches it needs before closing them");
}

Pool::Seat Pool::take_seat() {
  reap();
  for (Row row = 0; row < kMaxProcesses; ++row) {
    // One who died while taking this row lets go of the table lock before the lock on its byte.
    if (header().ledger.tickets[row] != 0 || segment_.file().byte_is_locked(row)) continue;
    Seat seat;
    seat.lifeline = segment_.file().reopen();
    seat.lifeline.lock_byte(row);
    seat.row = row;
    seat.ticket = ledger_.occupy(row);
    return seat;
  }
  throw Shortage("processes", kMaxProcesses);
}

void Pool::reap() {
  const Ledger::State& state = header().ledger;
  for (Row row = 0; row < state.rows; ++row) {
    if (state.tickets[row] != 0 && !segment_.file().byte_is_locked(row)) ledger_.vacate(row);
  }
  ledger_.sweep();
}

// A fork handler cannot fail the fork. A child that gets no row still reads what it inherits, so
// those blocks are kept for good; and without the lock there is no safe way on but to try again.
void Pool::seat_child() noexcept {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
    try {
      const TableLock lock(*this);
      try {
        child_seat_ = take_seat();
      } catch (...) {
        child_seat_.refusal = std::current_exception();
      }
      const Row heir = child_seat_.refusal ? kForeverRow : child_seat_.row;
      if (seated()) ledger_.copy_holds(seat_.row, heir);
      return;
    } catch (...) {
      continue;
    }
  }
}

}  // namespace shmpool
