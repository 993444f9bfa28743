#include "worker_memory/arena.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <exception>
#include <ranges>
#include <utility>

#include "os/errors.h"
#include "os/os.h"

namespace shmpool::worker_memory {
namespace {

// The need is the peak of this period and the last one. Whichever comes first ends a period.
constexpr auto kPeriod = std::chrono::seconds(4);
constexpr uint64_t kBatchesInPeriod = 16;
constexpr uint64_t kTrustedAtFirst = (64 << 20) / kChunk;
// Under ulimit -v, the arena's addresses are lost to everything else, also where it has gaps.
constexpr uint64_t kAddressesLeftForEachUsed = 16;

auto chunks_under(Range range) {
  return std::views::iota(range.offset / kChunk, round_up(range.end(), kChunk) / kChunk);
}

// The part of `range` that is made of whole chunks, which may be empty.
Range whole_chunks(Range range) {
  const uint64_t start = round_up(range.offset, kChunk);
  return {.offset = start, .size = std::max(start, range.end() / kChunk * kChunk) - start};
}

}  // namespace

// The chunk after any that is in use is readable, since some kernels read a little past a tensor's
// end.
Arena::Arena(uint64_t capacity)
    : capacity_(capacity),
      pages_(capacity, kChunk),
      extents_(new Heap::Extent[Heap::extents_for(capacity / kSmallest)]),
      allocations_(new Allocation[capacity / kSmallest]),
      heap_(state_, extents_.get()),
      chunks_(capacity / kChunk),
      trusted_(kTrustedAtFirst) {
  heap_.rebuild(capacity, {});
}

void Arena::open(const Headroom& headroom, uint64_t cache) {
  const std::scoped_lock lock(mutex_);
  headroom_.emplace(headroom);
  cache_ = cache / kChunk;
  short_ = refused_ = false;
  out_of_reach_ = capacity_;
  peaks_ = {};  // a worker's own worker has batches of its own
  peak_ = 0;
  keep_what_is_needed();
}

void* Arena::allocate(uint64_t size, Contents contents) noexcept {
  const std::scoped_lock lock(mutex_);
  active_ = true;
  const std::optional<Range> range = place_for(size);
  const uint64_t fresh = range ? fresh_chunks(*range) : 0;
  if (!range || (fresh > 0 && !(may_grow(fresh) && reach(*range)))) return decline(size);
  const Range whole = whole_chunks(*range);
  const bool on_trial = fresh > 0 && whole.size > 0 && used_ + (size / kChunk) > trusted_;
  const bool afresh = on_trial || (contents == Contents::kZeros && size > kLargestToTouch);
  if (afresh) withdraw(whole);
  if (cache_ == 0 || ((afresh || fresh > 0) && !expose(*range))) return decline(size);
  if (on_trial) pages_.avoid_huge(whole.offset, whole.size);
  allocations_[range->offset / kSmallest] = {.index = heap_.allocate(range->size),
                                             .on_trial = on_trial};
  occupy(*range, contents);
  keep_what_is_needed();
  return pages_.at(range->offset);
}

void Arena::free(void* data) noexcept {
  const std::scoped_lock lock(mutex_);
  const Allocation allocation = allocations_[offset_of(data) / kSmallest];
  const Range range = heap_.range(allocation.index);
  heap_.free(allocation.index);
  for (const uint64_t chunk : chunks_under(range)) {
    if (--chunks_[chunk].users == 0) --used_;
  }
  current_.fewest = std::min(current_.fewest, used_);
  has_gaps_ = true;
  if (allocation.on_trial) end_trial(whole_chunks(range));
  keep_what_is_needed();
}

void Arena::move_out(void* data, void* destination, uint64_t size) noexcept {
  const uint64_t offset = offset_of(data);
  auto* const to = static_cast<std::byte*>(destination);
  uint64_t done = 0;
  for (; size > kLargestToTouch && size - done >= kChunk; done += kChunk) {
    std::memcpy(to + done, pages_.at(offset + done), kChunk);
    pages_.discard(offset + done, kChunk);
  }
  std::memcpy(to + done, pages_.at(offset + done), size - done);
  free(data);
}

uint64_t Arena::size_of(const void* data) noexcept {
  const std::scoped_lock lock(mutex_);
  return heap_.range(allocations_[offset_of(data) / kSmallest].index).size;
}

bool Arena::must_grow_for(uint64_t size) noexcept {
  const std::scoped_lock lock(mutex_);
  const std::optional<Range> range = place_for(size);
  return range && fresh_chunks(*range) > 0;
}

Arena::Usage Arena::usage() noexcept {
  const std::scoped_lock lock(mutex_);
  return {.total = dirty_ * kChunk, .kept = (dirty_ - used_) * kChunk};
}

void Arena::end_batch() noexcept {
  const std::scoped_lock lock(mutex_);
  if (!batch_is_unusual()) current_.most = std::max(current_.most, peak_);
  // A batch that took nothing here says nothing about how much the others take.
  if (peak_ > 0) peaks_.add((peak_ - std::min(peak_, fewest_used())) * kChunk);
  peak_ = 0;
  if (++batches_ == kBatchesInPeriod) start_period();
  keep_what_is_needed();
}

void Arena::give_back() noexcept {
  const std::scoped_lock lock(mutex_);
  keep_nothing();
}

bool Arena::release_idle(bool memory_is_short, uint64_t kept_elsewhere,
                         Clock::time_point now) noexcept {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(active_, false)) last_active_ = now;
  if (now >= period_end_) {
    out_of_reach_ = capacity_;
    period_end_ = now + kPeriod;
    start_period();
  }
  // Others can take much memory between two calls, so the arena does not wait for the limit.
  const uint64_t reused = dirty_ - fewest_used() + (kept_elsewhere / kChunk);
  short_ = memory_is_short || (reused > 0 && !has_room(2 * reused));
  if (short_ || now - last_active_ >= kIdle) keep_nothing();
  return std::exchange(refused_, false) || short_;
}

void Arena::after_fork_in_child() {
  cache_ = 0;
  keep_at_most(0);  // or the parent would have to copy these pages when it reuses them
  mutex_.unlock();
}

uint64_t Arena::check_invariants() {
  const std::scoped_lock lock(mutex_);
  heap_.check_invariants(capacity_);
  std::vector<bool> is_free(chunks_.size());
  for (const Range gap : heap_.free_ranges()) {
    for (const uint64_t chunk : chunks_under(whole_chunks(gap))) is_free[chunk] = true;
  }
  uint64_t used = 0;
  uint64_t dirty = 0;
  for (uint64_t index = 0; const Chunk& chunk : chunks_) {
    invariant((chunk.users == 0) == is_free[index], "a chunk has users unless it is all free");
    invariant(chunk.users == 0 || chunk.dirty > 0, "a chunk in use is dirty");
    invariant(chunk.dirty == 0 || index < exposed_, "a dirty chunk is exposed");
    used += chunk.users > 0 ? 1 : 0;
    dirty += chunk.dirty > 0 ? 1 : 0;
    ++index;
  }
  invariant(used == used_ && dirty == dirty_, "the counts of chunks are true");
  invariant(current_.fewest <= used, "the period includes the present");
  return (dirty - used) * kChunk;
}

uint64_t Arena::offset_of(const void* data) const {
  return std::bit_cast<uintptr_t>(data) - std::bit_cast<uintptr_t>(pages_.at(0));
}

// Chunks that stayed in use all along hold a dataset's own cache, which stock would hold too.
uint64_t Arena::fewest_used() const { return std::min(current_.fewest, previous_.fewest); }

bool Arena::batch_is_unusual() const {
  return peaks_.is_unusual((peak_ - std::min(peak_, fewest_used())) * kChunk);
}

bool Arena::has_room(uint64_t chunks) const {
  constexpr uint64_t kForFullMargin = 1 << 30;
  try {
    if (headroom_) headroom_->require(chunks * kChunk, kForFullMargin);
    return true;
  } catch (const std::exception&) {  // a shortage, or figures that cannot be read
    return false;
  }
}

std::optional<Range> Arena::place_for(uint64_t size) const {
  if (cache_ == 0 || short_ || size > capacity_) return {};
  size = round_up(size, os::page_size());
  const auto offset = heap_.find(size);
  if (!offset || *offset + size > out_of_reach_) return {};
  return Range{.offset = *offset, .size = size};
}

uint64_t Arena::fresh_chunks(Range range) const {
  return std::ranges::count_if(chunks_under(range),
                               [&](uint64_t chunk) { return chunks_[chunk].dirty == 0; });
}

// What is left after growing must still satisfy release_idle(). Asking is slow, so a refusal
// stands.
bool Arena::may_grow(uint64_t chunks) {
  refused_ = refused_ || !has_room(chunks + (2 * (dirty_ + chunks - fewest_used())));
  return !refused_;
}

// Other mappings may stand in the way. Finding that out is slow, so here too a refusal stands.
bool Arena::reach(Range range) try {
  const uint64_t end = round_up(range.end(), kChunk);
  if (end <= exposed_ * kChunk) return true;
  if (end > os::address_space_left() / kAddressesLeftForEachUsed || !pages_.grow_to(end + kChunk)) {
    out_of_reach_ = end - kChunk;
    return false;
  }
  exposed_ = end / kChunk;
  return true;
} catch (const std::exception&) {  // there is a limit, and /proc cannot be read
  out_of_reach_ = exposed_ * kChunk;
  return false;
}

bool Arena::expose(Range range) {
  const uint64_t start = range.offset / kChunk * kChunk;
  return pages_.expose(start, round_up(range.end(), kChunk) - start);
}

// What malloc is about to take must not come on top of what is kept.
void* Arena::decline(uint64_t size) {
  const uint64_t kept = dirty_ - used_;
  keep_at_most(kept - std::min(kept, round_up(std::min(size, capacity_), kChunk) / kChunk));
  return nullptr;
}

void Arena::occupy(Range range, Contents contents) {
  for (const uint64_t index : chunks_under(range)) {
    Chunk& chunk = chunks_[index];
    const uint64_t start = index * kChunk;
    const uint64_t from = std::max(range.offset, start);
    const uint64_t to = std::min(range.end(), start + chunk.dirty);
    if (contents == Contents::kZeros && from < to) std::memset(pages_.at(from), 0, to - from);
    if (chunk.users++ == 0) ++used_;
    if (chunk.dirty == 0) ++dirty_;
    chunk.dirty = std::max<uint32_t>(chunk.dirty, std::min(range.end() - start, kChunk));
  }
  peak_ = std::max(peak_, used_);
}

// One byte written makes a whole huge page resident. So only memory that the worker was seen to
// fill earns it more huge pages.
void Arena::end_trial(Range whole) {
  const bool filled = 2 * os::resident_bytes(pages_.at(whole.offset), whole.size) >= whole.size;
  if (filled) trusted_ += 2 * whole.size / kChunk;
  withdraw(whole);
}

void Arena::withdraw(Range whole) {
  if (!pages_.withdraw(whole.offset, whole.size)) {
    cache_ = 0;  // an arena that cannot give memory back must not take more
    return;
  }
  for (const uint64_t chunk : chunks_under(whole)) {
    if (std::exchange(chunks_[chunk].dirty, 0) > 0) --dirty_;
  }
}

// From the top, which the heap uses last.
void Arena::keep_at_most(uint64_t chunks) {
  for (uint64_t chunk = exposed_; dirty_ - used_ > chunks && chunk-- > 0;) {
    if (chunks_[chunk].users > 0 || chunks_[chunk].dirty == 0) continue;
    withdraw({.offset = chunk * kChunk, .size = kChunk});
  }
  while (exposed_ > 0 && chunks_[exposed_ - 1].dirty == 0) --exposed_;
  pages_.shrink_to((exposed_ + 1) * kChunk);
}

// An unusual batch keeps enough for its ordinary samples, and none of its own peak.
void Arena::keep_what_is_needed() {
  const bool unusual = batch_is_unusual();
  const uint64_t most = std::max({current_.most, previous_.most, used_, unusual ? 0 : peak_});
  const uint64_t for_gaps = (most - fewest_used() + 3) / 4;
  const uint64_t needed =
      unusual ? std::max(peaks_.usual(), Peaks::kSlack) / kChunk : most + for_gaps - used_;
  keep_at_most(short_ ? 0 : std::min(cache_, needed));
}

void Arena::keep_nothing() {
  keep_at_most(0);
  if (!std::exchange(has_gaps_, false)) return;
  // A small allocation that lives on must not keep the rest of its chunk.
  try {
    for (const Range gap : heap_.free_ranges()) pages_.discard(gap.offset, gap.size);
  } catch (const std::bad_alloc&) {
    has_gaps_ = true;
  }
}

void Arena::start_period() {
  previous_ = std::exchange(current_, {.most = 0, .fewest = used_});
  batches_ = 0;
  keep_what_is_needed();
}

}  // namespace shmpool::worker_memory
