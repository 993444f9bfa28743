#include "pool/pool.h"

#include <algorithm>
#include <stdexcept>

#include "os/errors.h"
#include "pool/locks.h"

namespace shmpool {

Block::~Block() {
  if (!pool_) return;
  if (private_) {
    const std::scoped_lock gate(fork_gate());
    // Pages that this process no longer shares must not be reused while it lives.
    if (!pool_->private_pages_.remove(bytes_)) return;
  }
  if (pool_->seated()) pool_->ledger_.release(pool_->seat_.row, id_);
}

void Block::make_private() {
  const std::scoped_lock gate(fork_gate());
  pool_->private_pages_.add(bytes_);
  private_ = true;
  unsent_ = false;
}

std::shared_ptr<Pool> Pool::create(const Headroom& headroom, Sizes sizes,
                                   const std::optional<std::string>& directory) {
  std::shared_ptr<Pool> pool(
      new Pool(headroom, headroom, directory, sizes.max_size.value_or(sizes.size)));
  pool->join();
  pool->resize(sizes);
  return pool;
}

std::shared_ptr<Pool> Pool::attach(const Headroom& headroom, int fd) {
  std::shared_ptr<Pool> pool(new Pool(headroom, fd));
  pool->join();
  return pool;
}

Block Pool::adopt(BlockId id, bool unsent) {
  const Range range = ledger_.range(id);
  std::byte* start = segment_.mapping().at(segment_.layout().payload_at + range.offset);
  return {shared_from_this(), id, {start, range.size}, unsent};
}

Block Pool::allocate(uint64_t size) {
  if (size == 0) throw std::invalid_argument("a block cannot be empty");
  std::optional<Turn> turn(std::in_place, *this);
  const Row holder = row();
  ledger_.sweep();
  auto offset = ledger_.heap().find(size);
  if (!offset || ledger_.full() || !backing_.covers({.offset = *offset, .size = size})) {
    reap();
    offset = ledger_.heap().find(size);
  }
  if (!offset) {
    // Name the limit that the user can act on, if that one refuses too.
    if (size > header().max_size) throw Shortage("max_size", header().max_size);
    headroom_.require(size, size);
    segment_.layout().throw_too_small();
  }
  if (ledger_.full()) {
    segment_.reserve_chunk(headroom_);
    ledger_.add_chunk();
  }
  Block block = adopt(ledger_.allocate(holder, size), true);
  const Range range{.offset = *offset, .size = size};
  if (!backing_.covers(range)) {
    // The range is already ours, so the others can go on while it gets its memory.
    turn.reset();
    grow(range);
    turn.emplace(*this);
  }
  segment_.expose();  // another process may have backed the range since this turn began
  count_allocation();
  const Range cold = segment_.take_cold(range);
  turn.reset();
  segment_.warm_up(cold);
  return block;
}

void Pool::count_allocation() {
  Header& shared = header();
  ++shared.allocations;
  if (shared.ledger.used_bytes > shared.peak_used_bytes) {
    // used_bytes includes requests that are waiting to grow, and those may yet be refused.
    const uint64_t used = std::min(shared.ledger.used_bytes, backing_.reserved());
    shared.peak_used_bytes = std::max(shared.peak_used_bytes.load(), used);
  }
}

void Pool::grow(Range range) {
  const GrowthLock lock(*this);
  uint64_t needed = Backing::total(backing_.missing(range));
  if (needed == 0) return;
  const uint64_t max_size = header().max_size;
  // Gaps too small for this block pay for it, past `size` plus 1.5 times the peak and past
  // max_size. One of them may be in the block's first slab, and its last is rounded up.
  const uint64_t allowance = header().peak_used_bytes / 2 * 3;
  shrink(header().size + allowance - std::min(allowance, needed + (2 * kSlab)), false);
  if (needed <= max_size) shrink(max_size - needed, true);
  needed = Backing::total(backing_.missing(range));
  const uint64_t room = max_size - std::min(max_size, backing_.reserved());
  if (needed > room) throw Shortage("max_size", max_size, room);
  range.size += std::min(round_up(range.end(), kSlab) - range.end(), room - needed);
  backing_.add(backing_.missing(range));
}

// Needs the growth lock.
void Pool::shrink(uint64_t target, bool all_or_nothing) {
  const uint64_t reserved = backing_.reserved();
  if (reserved <= target) return;
  Backing::Pieces idle;
  {
    const Turn turn(*this);
    reap();
    idle = backing_.highest_idle(ledger_.heap().free_ranges(), reserved - target);
    if (all_or_nothing && Backing::total(idle) < reserved - target) return;
    backing_.withdraw(idle);
  }
  backing_.discard(idle);
}

bool Pool::can_send(const Block& block) const { return block.unsent_ && block.pool_.get() == this; }

Handle Pool::send(std::span<Block* const> blocks) {
  std::vector<BlockId> ids;
  ids.reserve(blocks.size());
  for (Block* block : blocks) {
    invariant(can_send(*block), "a block is sent once, through its own pool");
    block->unsent_ = false;
    ids.push_back(block->id_);
  }
  const Turn turn(*this);
  return {.pool_id = segment_.layout().pool_id, .parcel = ledger_.send(row(), ids)};
}

std::vector<Block> Pool::receive(Handle handle) {
  if (handle.pool_id != segment_.layout().pool_id) throw StaleHandle();
  std::vector<Block> blocks;
  const Turn turn(*this);
  for (const BlockId id : ledger_.receive(row(), handle.parcel)) blocks.push_back(adopt(id, false));
  return blocks;
}

void Pool::resize(Sizes sizes) {
  const GrowthLock lock(*this);
  const uint64_t reserved = backing_.reserved();
  const uint64_t max_size = sizes.max_size.value_or(os::kUnlimited);
  if (sizes.size > reserved) {
    headroom_.require(sizes.size - reserved, sizes.size - reserved);
    backing_.add(backing_.lowest_unbacked(sizes.size - reserved));
  }
  shrink(sizes.size < header().size ? sizes.size : max_size, false);
  header().size = sizes.size;
  header().max_size = max_size;
}

void Pool::trim() {
  const GrowthLock lock(*this);
  shrink(header().size, false);
}

Stats Pool::stats() {
  const Turn turn(*this);
  reap();
  const Header& shared = header();
  const uint64_t reserved = backing_.reserved();
  return {.reserved_bytes = reserved,
          .used_bytes = std::min(shared.ledger.used_bytes, reserved),
          .peak_used_bytes = shared.peak_used_bytes,
          .live_blocks = shared.ledger.live_blocks,
          .allocations = shared.allocations};
}

uint64_t Pool::received_bytes() {
  const Turn turn(*this);
  reap();
  return ledger_.received_bytes();
}

void Pool::check_invariants() {
  const Turn turn(*this);
  ledger_.check_invariants();
}

}  // namespace shmpool
