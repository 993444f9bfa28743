// Messages and channels, and taking back those that nobody can read any more.
// Locking: as in pool.h.
#include <algorithm>
#include <set>

#include "os/errors.h"
#include "pool/locks.h"
#include "pool/pool.h"

namespace shmpool {

Block Pool::open_channel() {
  const LockGuard lock(*this);
  const Slot holder = slot();
  ledger_.free_unheld();
  if (ledger_.full()) reap_here();
  if (ledger_.full()) add_chunk();
  return hold(ledger_.allocate(holder, 0));
}

Owner Pool::owner_of(const Block& channel) {
  invariant(channel.pool().get() == this && channel.bytes().empty(), "an owner is a channel");
  return ledger_.channel(channel.id());  // its record does not change while it is held
}

bool Pool::has_reader(const Owner& channel) {
  const LockGuard lock(*this);
  const Slot own = slot();
  const auto is_alive = [&](Slot holder) { return holder == own || file().byte_is_locked(holder); };
  // Slots are taken from the lowest, so while the last is vacant every forked child has got one.
  return ledger_.process(kMaxProcesses - 1).serial == 0 && ledger_.lives(channel) &&
         ledger_.is_held(channel.id, is_alive);
}

Handle Pool::send(std::span<const Block* const> blocks, std::optional<Owner> owner) {
  std::vector<BlockId> ids;
  ids.reserve(blocks.size());
  for (const Block* block : blocks) {
    invariant(block->pool().get() == this, "a block is sent through its own pool");
    ids.push_back(block->id());
  }
  std::optional<LockGuard> lock(std::in_place, *this);
  const Slot sender = slot();
  if (ledger_.free_claims() < ids.size()) {
    lock.reset();
    reap();
    lock.emplace(*this);
  }
  while (ledger_.free_claims() < ids.size()) add_chunk();
  if (owner && owner->pool_id != id()) header().has_foreign_owners = true;
  return ledger_.send(ids, owner.value_or(ledger_.process(sender)));
}

std::vector<Block> Pool::receive(const Handle& handle) {
  std::vector<Block> blocks;
  std::optional<LockGuard> lock(std::in_place, *this);
  const Slot holder = slot();
  const auto ids = ledger_.blocks_of(handle);
  blocks.reserve(ids.size());
  for (const BlockId id : ids) blocks.push_back(hold(id));
  ledger_.receive(holder, handle);
  lock.reset();
  for (Block& block : blocks) map(block);
  return blocks;
}

void Pool::discard_messages(const Owner& owner) {
  const LockGuard lock(*this);
  ledger_.drop_messages([&](const Owner& other) { return other == owner; });
}

bool Pool::has_unread_messages(std::optional<Owner> owner) {
  reap();
  const LockGuard lock(*this);
  bool found = false;
  ledger_.drop_messages([&](const Owner& other) {
    found |= other == owner.value_or(other);
    return false;
  });
  return found;
}

// Needs the table lock. An unread message may hold the last end of another channel.
void Pool::reap_here() {
  for (Slot slot = 0; slot < header().ledger.slots; ++slot) {
    if (header().ledger.serials[slot] != 0 && !file().byte_is_locked(slot)) ledger_.vacate(slot);
  }
  const auto is_gone = [&](const Owner& owner) {
    return owner.pool_id == id() && !ledger_.lives(owner);
  };
  ledger_.free_unheld();
  while (ledger_.drop_messages(is_gone)) ledger_.free_unheld();
}

// A batch may lie on a queue whose channel is in the sharing pool. That pool is asked under its
// own lock alone, which is safe because an owner that is gone never comes back. A member that has
// not attached it leaves the message to one that has.
void Pool::reap() {
  std::set<Owner> foreign;
  {
    const LockGuard lock(*this);
    reap_here();
    if (!header().has_foreign_owners) return;
    ledger_.drop_messages([&](const Owner& owner) {
      if (owner.pool_id != id()) foreign.insert(owner);
      return false;
    });
  }
  std::set<Owner> gone;
  for (const auto& other : all()) {
    const auto is_there = [&](const Owner& owner) { return owner.pool_id == other->id(); };
    if (std::ranges::none_of(foreign, is_there)) continue;
    const LockGuard lock(*other);
    other->reap_here();
    for (const Owner& owner : foreign) {
      if (is_there(owner) && !other->ledger_.lives(owner)) gone.insert(owner);
    }
  }
  const LockGuard lock(*this);
  if (ledger_.drop_messages([&](const Owner& owner) { return gone.contains(owner); })) reap_here();
}

}  // namespace shmpool
