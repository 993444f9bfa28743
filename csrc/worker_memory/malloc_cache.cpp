#include "worker_memory/malloc_cache.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "os/libc_heap.h"

namespace shmpool::worker_memory {
namespace {

// A decoded photo of 40 megapixels fits. Anything larger keeps a mapping of its own, which calloc
// need not clear and realloc need not copy.
constexpr uint64_t kLargestInHeap = 128 << 20;
constexpr uint64_t kMostFreeAtEnd = 1 << 30;
// A busy worker trims this often, so that it forgets an old peak.
constexpr auto kBetweenTrims = std::chrono::seconds(30);
// A worker that used less than this between two calls of release_idle() was only waiting.
constexpr auto kBusyCpuTime = std::chrono::milliseconds(10);
// A trim visits every large gap in the heap, and a forked worker has all of the trainer's. So
// the next one waits this many times as long as the last one took.
constexpr int kPauseAfterTrim = 20;
// Stock pays about this for freeing the pages too, so that part of a trim calls for no pause.
constexpr auto kToFreeOneMiB = std::chrono::microseconds(200);
// A look reads a file in /proc.
constexpr auto kBetweenLooks = std::chrono::milliseconds(25);
// What is kept hides how little a later batch needs. So a large amount is given back after each
// batch, until this many have needed it, and then after the 4th batch, the 8th, the 16th and so on.
constexpr uint64_t kBatchesToTrust = 3;

uint64_t allocated(const os::MallocUsage& usage) { return usage.in_heap + usage.mapped; }

}  // namespace

bool MallocCache::open(std::optional<uint64_t> cache) {
  const std::scoped_lock lock(mutex_);
  open_ = cache != 0 && os::malloc_is_untuned();
  if (!open_) return cache == 0;
  cache_ = cache;
  short_ = false;
  set_thresholds();
  os::make_room_for_small_blocks();
  // Reusing what the trainer had free takes memory, but does not show as growth.
  if (cache) trim();
  peaks_ = {};
  batches_ = 0;
  period_end_ = Clock::now() + kBetweenTrims;
  start_afresh();
  return true;
}

// The arena's huge pages are faster, so it gives way only where a decoder is the larger user.
bool MallocCache::is_better_for(uint64_t size) noexcept {
  const std::scoped_lock lock(mutex_);
  if (!open_ || size >= kLargestInHeap) return false;
  const uint64_t least = std::max({size, Peaks::kSlack, arena_.usage().total});
  return (measured_ >= least || measure() >= least) && os::malloc_has_resident(size);
}

uint64_t MallocCache::kept() noexcept {
  const std::scoped_lock lock(mutex_);
  return open_ ? measure() : 0;
}

void MallocCache::look() noexcept {
  const std::scoped_lock lock(mutex_);
  if (open_) trim_if_unusual(Clock::now());
}

void MallocCache::end_batch() noexcept {
  const std::scoped_lock lock(mutex_);
  active_ = true;
  if (!open_) return;
  const auto now = Clock::now();
  if (now >= next_look_) {
    next_look_ = now + kBetweenLooks;
    measure();
  }
  const uint64_t peak = std::exchange(peak_, measured_);
  if (batches_ > 0 && !hides_need_) peaks_.add(peak);
  hides_need_ = measured_ > Peaks::kSlack;
  const bool is_on_trial = std::has_single_bit(batches_++) || peaks_.count() < kBatchesToTrust;
  const bool is_doubtful = is_on_trial ? hides_need_ : peaks_.is_unusual(measured_);
  const bool may_trim = cache_ || now >= next_trim_;  // the user's bound is worth any wait
  if (now >= period_end_) {
    peaks_ = {};
    batches_ = 1;
    period_end_ = now + kBetweenTrims;
  } else if (!may_trim || !(is_doubtful || keeps_too_much())) {
    return;
  }
  trim();
  start_afresh();
}

void MallocCache::give_back() noexcept {
  const std::scoped_lock lock(mutex_);
  if (open_) trim();
}

void MallocCache::release_idle(bool memory_is_short, Clock::time_point now) noexcept {
  const std::scoped_lock lock(mutex_);
  if (!open_) return;
  const bool computed = os::process_cpu_time() - cpu_time_ >= kBusyCpuTime;
  if (std::exchange(active_, false) || computed) {
    last_active_ = now;
    worked_ = true;
  }
  if (std::exchange(short_, memory_is_short) != memory_is_short) {
    open_ = os::malloc_is_untuned();  // the program may have set its own thresholds by now
    if (open_) set_thresholds();
    if (short_) trim();
  } else if (now >= next_trim_ && worked_ && now - last_active_ >= kIdle) {
    trim();
    start_afresh();
  } else if (now >= next_trim_ && worked_ && keeps_too_much()) {
    trim();  // the floor stays, or it would include the temporaries of this sample
  } else {
    trim_if_unusual(now);
  }
  cpu_time_ = os::process_cpu_time();
}

void MallocCache::after_fork_in_child() {
  short_ = true;
  if (std::exchange(open_, false) && os::malloc_is_untuned()) set_thresholds();
  mutex_.unlock();
}

int64_t MallocCache::outside_arena() const {
  return static_cast<int64_t>(os::anonymous_bytes()) - static_cast<int64_t>(arena_.usage().total);
}

uint64_t MallocCache::measure() {
  measured_ = std::max<int64_t>(0, outside_arena() - floor_);
  peak_ = std::max(peak_, measured_);
  return measured_;
}

bool MallocCache::keeps_too_much() {
  if (!short_ && !cache_) return false;
  const uint64_t allowed = short_ ? 0 : *cache_ - std::min(*cache_, arena_.usage().kept);
  return measure() > std::max(allowed, kChunk);
}

// Growth that is still allocated belongs to the sample in hand, or to the dataset's own cache.
void MallocCache::trim_if_unusual(Clock::time_point now) {
  if (now < next_look_ || peaks_.count() < kBatchesToTrust) return;
  next_look_ = now + kBetweenLooks;
  if (!peaks_.is_unusual(measure()) || now < next_trim_) return;
  const auto began = os::thread_cpu_time();
  const os::MallocUsage usage = os::malloc_usage();
  const uint64_t in_use = allocated(usage) - std::min(allocated(usage), allocated_);
  const uint64_t kept = std::min(usage.free_in_heap, measured_ - std::min(measured_, in_use));
  next_trim_ = now + (kPauseAfterTrim * (os::thread_cpu_time() - began));
  if (peaks_.is_unusual(kept)) trim();
}

// Glibc cannot be told to adjust them itself again. The most that it would choose comes closest.
void MallocCache::set_thresholds() const {
  const uint64_t mapped = short_ ? os::kLargestAutomaticThreshold : kLargestInHeap;
  const uint64_t trimmed = short_ ? 2 * mapped : kMostFreeAtEnd;
  os::set_malloc_thresholds(mapped, std::min(trimmed, cache_.value_or(trimmed)));
}

void MallocCache::trim() {
  const uint64_t before = measured_;
  const auto began = os::thread_cpu_time();
  os::trim_malloc();
  const auto took = os::thread_cpu_time() - began;
  const auto freed = static_cast<int64_t>((before - std::min(before, measure())) >> 20U);
  next_trim_ = Clock::now() + (kPauseAfterTrim * (took - (freed * kToFreeOneMiB)));
  measured_ = 0;
}

void MallocCache::start_afresh() {
  floor_ = outside_arena();
  allocated_ = allocated(os::malloc_usage());
  measured_ = peak_ = 0;
  worked_ = hides_need_ = false;
}

}  // namespace shmpool::worker_memory
