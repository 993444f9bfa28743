// Blocks, and the memory behind them.
// Locking: as in pool.h.
#include "pool/pool.h"

#include <algorithm>
#include <stdexcept>
#include <string_view>

#include "os/errors.h"
#include "pool/locks.h"

namespace shmpool {
namespace {

constexpr uint64_t kMillisecond = 1'000'000;

uint64_t in_pages(uint64_t size) {
  return size == os::kUnlimited ? size : round_up(size, os::page_size());
}

uint64_t less(uint64_t amount, uint64_t taken) { return amount - std::min(amount, taken); }

}  // namespace

std::shared_ptr<Pool> Pool::create(const Headroom& headroom, Sizes sizes,
                                   const PoolOptions& options) {
  std::shared_ptr<Pool> pool(new Pool(headroom, headroom, options));
  pool->header().idle_time = static_cast<uint64_t>(options.idle_seconds * 1e9);
  pool->join();
  pool->header().creator = pool->this_process();
  pool->resize(sizes);
  return pool;
}

std::shared_ptr<Pool> Pool::attach(const Headroom& headroom, os::File file) {
  std::shared_ptr<Pool> pool(new Pool(headroom, std::move(file)));
  pool->join();
  return pool;
}

Block Pool::hold(BlockId id) { return {shared_from_this(), id, ledger_.range(id)}; }

// Gives a block its address. The caller has no lock.
void Pool::map(Block& block) try {
  if (block.range_.size == 0) return;
  try {
    const std::scoped_lock lock(holds_mutex());
    block.data_ = holds_.map(block.id_, block.range_, false);
  } catch (const std::system_error&) {
    const auto pools = all();
    const std::scoped_lock lock(holds_mutex());
    for (const auto& pool : pools) pool->holds_.windows().close_idle();
    block.data_ = holds_.map(block.id_, block.range_, true);
  }
} catch (const std::system_error& error) {
  const uint64_t limit = os::address_space_limit();
  if (error.code().value() != ENOMEM || limit == os::kUnlimited) throw;
  throw Shortage("address_space", limit, os::address_space_left(), block.range_.size);
}

// Any member may have shrunk the pool, so each looks at its own windows from time to time.
void Pool::close_idle_windows() {
  const std::scoped_lock lock(holds_mutex());
  holds_.windows().close_idle_if_many();
}

void Pool::add_chunk() {
  segment_.reserve_chunk(headroom_);
  ledger_.add_chunk();
}

Block Pool::allocate(uint64_t size, Runner slow) try {
  return take(size, os::kUnlimited, slow).value();  // NOLINT(bugprone-unchecked-optional-access)
} catch (Shortage& shortage) {
  shortage.request = size;
  throw;
}

std::optional<Block> Pool::allocate_ahead(uint64_t size, uint64_t spare, Runner slow) try {
  if (const uint64_t now = os::now(); now - ceiling_time_ > 100 * kMillisecond) {
    const uint64_t reserved = backing_.reserved();
    const uint64_t more = headroom_.spare(std::max(size, spare / 2));
    ceiling_ = reserved + std::min(more, less(segment_.layout().payload_size, reserved));
    ceiling_time_ = now;
  }
  const uint64_t most =
      std::min(header().max_size.load(), std::max<uint64_t>(ceiling_, backing_.reserved()));
  return take(size, less(most, spare), slow);
} catch (const Shortage&) {
  return {};
}

// Returns nothing if more than `most_used` bytes would then be in use.
std::optional<Block> Pool::take(uint64_t size, uint64_t most_used, Runner slow) {
  if (size == 0) throw std::invalid_argument("a block cannot be empty");
  if (size > header().max_size) throw Shortage("max_size", header().max_size);
  const auto too_full = [&] {
    return most_used != os::kUnlimited && size > less(most_used, header().ledger.used_bytes);
  };
  const auto find = [&] {
    return size <= segment_.layout().payload_size ? ledger_.heap().find(size) : std::nullopt;
  };
  std::optional<LockGuard> lock(std::in_place, *this);
  const Slot holder = slot();
  ledger_.free_unheld();
  auto offset = find();
  if (!offset || too_full() || ledger_.full() ||
      !backing_.covers({.offset = *offset, .size = size})) {
    lock.reset();
    reap();
    lock.emplace(*this);
    offset = find();
  }
  if (too_full()) return {};
  if (!offset) {
    headroom_.require(size, size);  // name the limit that the user can act on, if it refuses too
    segment_.layout().throw_too_small();
  }
  if (ledger_.full()) add_chunk();
  Block block = hold(ledger_.allocate(holder, size));
  const Range range{.offset = *offset, .size = size};
  if (!backing_.covers(range)) {
    // The range is already ours, so the others can go on while it gets its memory.
    lock.reset();
    slow([&] { grow(range); });
    lock.emplace(*this);
  }
  count_allocation();
  lock.reset();
  backing_.make_huge_if_unused(range);
  backing_.note_use(range);
  map(block);
  std::unique_lock holds(holds_mutex());
  const Range unmapped = holds_.take_unmapped(range);
  holds.unlock();
  if (unmapped.size > 0)
    os::populate(block.bytes().subspan(unmapped.offset - range.offset, unmapped.size));
  return block;
}

void Pool::count_allocation() {
  Header& shared = header();
  ++shared.allocations;
  // used_bytes includes requests that are waiting to grow, and those may yet be refused.
  const uint64_t used = std::min(shared.ledger.used_bytes, backing_.reserved());
  if (used > shared.peak_used_bytes) shared.peak_used_bytes = used;
}

void Pool::grow(Range range) {
  try {
    back(range, false);
  } catch (const Shortage& shortage) {
    if (shortage.what() == std::string_view("max_size")) throw;
    for (const auto& pool : all()) pool->trim();
    back(range, true);
  }
}

// A large request may fit in no backed gap. If growing would then pass a limit, or `size` plus
// 1.5 times the peak, the pool first returns the gaps' memory to the system.
void Pool::back(Range range, bool with_own_gaps) {
  const GrowthLock lock(*this);
  const uint64_t needed = Backing::total(backing_.missing(range));
  if (needed == 0) return;
  const uint64_t max_size = in_pages(header().max_size);
  shrink(in_pages(header().size + less(header().peak_used_bytes / 2 * 3, needed + kSlab)), false);
  const uint64_t most = with_own_gaps ? std::min(max_size, backing_.reserved()) : max_size;
  if (needed <= most) shrink(most - needed, true);
  const uint64_t room = less(max_size, backing_.reserved());
  if (needed > room) throw Shortage("max_size", header().max_size, room);
  // On to the end of the slab, which spares the next requests a visit.
  const uint64_t end = in_pages(range.end());
  range.size = end - range.offset + std::min(round_up(end, kSlab) - end, room - needed);
  backing_.add(backing_.missing(range));
}

// Needs the growth lock. `target` is a number of whole pages.
void Pool::shrink(uint64_t target, bool all_or_nothing, uint64_t idle_since) {
  const uint64_t excess = less(backing_.reserved(), target);
  if (excess == 0) return;
  reap();
  Backing::Pieces idle;
  {
    const LockGuard lock(*this);
    idle = backing_.highest_idle(ledger_.heap().free_ranges(), excess, idle_since);
    if (all_or_nothing && Backing::total(idle) < excess) return;
    backing_.withdraw(idle);
  }
  backing_.discard(idle);
}

void Pool::resize(Sizes sizes) {
  const GrowthLock lock(*this);
  if (sizes.is_default) {
    const uint64_t half_of_headroom = headroom_.spare(sizes.size) / 2 / kSlab * kSlab;
    sizes.size = std::min(
        {sizes.size, segment_.layout().payload_size, backing_.reserved() + half_of_headroom});
  }
  const uint64_t max_size = sizes.max_size.value_or(os::kUnlimited);
  if (const uint64_t lacking = less(in_pages(sizes.size), backing_.reserved()); lacking > 0) {
    headroom_.require(lacking, lacking);
    backing_.add(backing_.lowest_unbacked(lacking), sizes.is_default);
  }
  shrink(in_pages(sizes.size < header().size ? sizes.size : max_size), false);
  header().size = sizes.size;
  header().max_size = max_size;
  close_idle_windows();
}

// What the pool keeps though it is unused. Nobody is left to want that once its creator is gone.
uint64_t Pool::floor() const {
  return process_lives(header().creator) ? in_pages(header().size) : 0;
}

void Pool::trim() {
  const GrowthLock lock(*this);
  shrink(floor(), false);
  backing_.recover();
  close_idle_windows();
}

void Pool::release_idle() {
  // Blocks that a running loader frees and takes again within this time are not idle.
  constexpr uint64_t kMoment = 500 * kMillisecond;
  constexpr uint64_t kLongestRest = 20'000 * kMillisecond;
  close_idle_windows();
  const uint64_t now = os::now();
  // Every member comes by, and one look for all of them is enough.
  if (now < header().last_idle_check + (kMoment / 2) || backing_.reserved() <= floor()) return;
  header().last_idle_check = now;
  const bool is_short = headroom_.is_short();
  if (!is_short && now < header().rests_until) return;
  const bool is_orphan =
      segment_.layout().purpose == Purpose::kBatches && !process_lives(header().creator);
  const GrowthLock lock(*this, os::kLockWait);
  const uint64_t before = backing_.reserved();
  const uint64_t began = os::now();
  shrink(floor(), false, less(now, is_short || is_orphan ? kMoment : header().idle_time));
  // A look takes long where there are many gaps, so those that find nothing get 0.5% of the time.
  if (backing_.reserved() == before)
    header().rests_until = now + std::min(200 * (os::now() - began), kLongestRest);
}

Stats Pool::stats() {
  reap();
  const LockGuard lock(*this);
  const Header& shared = header();
  uint64_t reserved = backing_.reserved();
  // Memory comes in pages, but a size that was asked for is reported as it was given.
  for (const uint64_t setting : {shared.size.load(), shared.max_size.load()}) {
    if (reserved == in_pages(setting)) reserved = setting;
  }
  return {.reserved_bytes = reserved,
          .used_bytes = std::min(shared.ledger.used_bytes, reserved),
          .peak_used_bytes = shared.peak_used_bytes,
          .live_blocks = shared.ledger.live_blocks,
          .allocations = shared.allocations};
}

uint64_t Pool::received_bytes() {
  reap();
  const LockGuard lock(*this);
  return ledger_.received_bytes(slot());
}

void Pool::check_invariants() {
  const LockGuard lock(*this);
  ledger_.check_invariants();
}

}  // namespace shmpool
