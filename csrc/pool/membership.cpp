// How a process gets a slot, and passes its holds to a forked child. Liveness is a file lock and
// not a pid, since pids are reused.
// Locking: as in pool.h. The fork handlers take holds_mutex() before the table lock, which is safe
// because no other thread of this process is past the gate.
#include <chrono>
#include <map>
#include <utility>

#include "os/errors.h"
#include "pool/locks.h"
#include "pool/pool.h"

namespace shmpool {
namespace {

// Guarded by the fork gate. Never destroyed, because a Block can outlive static objects.
std::map<Pool*, std::weak_ptr<Pool>>& joined_pools() {
  static auto* const pools = new std::map<Pool*, std::weak_ptr<Pool>>;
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
    holds_mutex().lock();
    for (const auto& [pool, reference] : joined_pools()) pool->prepare_child();
  };
  const auto in_parent = [] {
    for (const auto& [pool, reference] : joined_pools()) pool->child_slot_ = {};
    holds_mutex().unlock();
    fork_gate().unlock();
  };
  const auto in_child = [] {
    for (const auto& [pool, reference] : joined_pools()) pool->become_child();
    holds_mutex().unlock();
    fork_gate().unlock();
  };
  [[maybe_unused]] static const bool registered =
      (os::on_fork(before_fork, in_parent, in_child), true);

  const LockGuard lock(*this);
  slot();
  joined_pools().emplace(this, weak_from_this());
}

Pool::~Pool() {
  const std::scoped_lock gate(fork_gate());
  joined_pools().erase(this);
  // Inside the gate, or a child forked in between would keep this slot alive.
  slot_ = {};
}

std::vector<std::shared_ptr<Pool>> Pool::all() {
  std::vector<std::shared_ptr<Pool>> pools;
  const std::scoped_lock gate(fork_gate());
  pools.reserve(joined_pools().size());
  for (const auto& [pool, reference] : joined_pools()) {
    if (auto alive = reference.lock()) pools.push_back(std::move(alive));
  }
  return pools;
}

std::shared_ptr<Pool> Pool::find(uint64_t id) {
  for (const auto& pool : all()) {
    if (pool->id() == id) return pool;
  }
  return nullptr;
}

// A process that lost its file lock is taken for dead, and must keep off the slot's next owner.
bool Pool::has_slot() const { return slot_.owner.serial != 0 && ledger_.lives(slot_.owner); }

// Needs the table lock. A child that got no slot at its fork takes one when it first needs it.
Slot Pool::slot() {
  if (slot_.owner.serial == 0) {
    ProcessSlot taken = take_slot();
    const std::scoped_lock lock(holds_mutex());
    for (const BlockId id : holds_.all()) ledger_.hold(taken.owner.id, id);
    slot_ = std::move(taken);
    header().members[slot_.owner.id].pid = os::process_id();
  }
  if (!has_slot()) {
    fail_to(EBADF,
            "use the pool: this process closed shmpool's file descriptors, so the pool took its"
            " blocks back; clone the tensors it needs before closing them");
  }
  return slot_.owner.id;
}

Owner Pool::this_process() {
  const LockGuard lock(*this);
  return ledger_.process(slot());
}

bool Pool::process_lives(const Owner& process) const {
  return ledger_.lives(process) && file().byte_is_locked(process.id);
}

Pool::ProcessSlot Pool::reserve_slot() {
  const LockGuard lock(*this);
  ProcessSlot taken = take_slot();
  taken.anchor.reset();
  return taken;
}

Pool::ProcessSlot Pool::take_slot() {
  reap_here();
  for (Slot slot = 0; slot < kMaxProcesses; ++slot) {
    // One who died while taking this slot lets go of the table lock before the lock on its byte.
    if (header().ledger.serials[slot] != 0 || file().byte_is_locked(slot)) continue;
    ProcessSlot taken;
    taken.lock = file().reopen();
    taken.anchor =
        std::make_unique<os::Mapping>(taken.lock, 0, os::page_size(), os::Placement::kGuarded);
    taken.lock.lock_byte(slot);
    header().members[slot].reset();
    ledger_.occupy(slot);
    taken.owner = ledger_.process(slot);
    return taken;
  }
  throw Shortage("processes", kMaxProcesses);
}

// A fork handler cannot fail the fork, and must not wait for long. A child that gets no slot
// shares the parent's file lock instead, and the parent never lets go of what the child inherits.
void Pool::prepare_child() noexcept {
  holds_.before_fork();
  if (!has_slot()) return;
  try {
    const TableLock lock(*this, std::chrono::seconds(2), [] {});
    child_slot_ = take_slot();
    ledger_.copy_holds(slot_.owner.id, child_slot_.owner.id);
  } catch (...) {
    holds_.keep_all();
  }
}

void Pool::become_child() noexcept {
  holds_.in_child();
  if (child_slot_.owner.serial == 0) {
    // If the parent has lost its slot, so has the child: their blocks may be another's by now.
    if (has_slot()) slot_.owner = {};
    return;
  }
  slot_ = std::exchange(child_slot_, {});
  header().members[slot_.owner.id].pid = os::process_id();
}

}  // namespace shmpool
