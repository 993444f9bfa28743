#include "worker_memory/malloc_cache.h"

#include <algorithm>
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
// A worker that used less than this between two calls of tend() was only waiting.
constexpr auto kBusyCpuTime = std::chrono::milliseconds(10);
// A trim visits every large gap in the heap, and a forked worker has all of the trainer's. So
// the next one waits this many times as long as the last one took.
constexpr int kPauseAfterTrim = 20;

}  // namespace

bool MallocCache::open(std::optional<uint64_t> cache) {
  const std::scoped_lock lock(mutex_);
  open_ = cache != 0 && os::malloc_is_untuned();
  if (!open_) return cache == 0;
  cache_ = cache;
  short_ = false;
  set_thresholds();
  // Reusing what the trainer had free takes memory, but does not show as growth.
  if (cache) trim();
  start_afresh();
  return true;
}

bool MallocCache::has_at_hand(uint64_t size) noexcept {
  const std::scoped_lock lock(mutex_);
  // Without growth, the piece would be one that the trainer had free, and writing would copy it.
  return open_ && size < kLargestInHeap && (measured_ >= size || measure() >= size) &&
         os::malloc_has_resident(size);
}

uint64_t MallocCache::kept() noexcept {
  const std::scoped_lock lock(mutex_);
  return open_ ? measure() : 0;
}

void MallocCache::end_batch() noexcept {
  const std::scoped_lock lock(mutex_);
  active_ = true;
  if (!open_) return;
  const auto now = Clock::now();
  const bool may_trim = cache_ || now >= next_trim_;  // the user's bound is worth any wait
  if (now < period_end_ && !(may_trim && keeps_too_much())) return;
  trim();
  start_afresh();
}

void MallocCache::give_back() noexcept {
  const std::scoped_lock lock(mutex_);
  if (open_) trim();
}

void MallocCache::tend(bool memory_is_short, Clock::time_point now) noexcept {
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
  return measured_ = std::max<int64_t>(0, outside_arena() - floor_);
}

bool MallocCache::keeps_too_much() {
  if (!short_ && !cache_) return false;
  const uint64_t allowed = short_ ? 0 : *cache_ - std::min(*cache_, arena_.usage().kept);
  return measure() > std::max(allowed, kChunk);
}

// Glibc cannot be told to adjust them itself again. The most that it would choose comes closest.
void MallocCache::set_thresholds() const {
  const uint64_t mapped = short_ ? os::kLargestAutomaticThreshold : kLargestInHeap;
  const uint64_t trimmed = short_ ? 2 * mapped : kMostFreeAtEnd;
  os::set_malloc_thresholds(mapped, std::min(trimmed, cache_.value_or(trimmed)));
}

void MallocCache::trim() {
  const auto began = os::thread_cpu_time();
  os::trim_malloc();
  next_trim_ = Clock::now() + (kPauseAfterTrim * (os::thread_cpu_time() - began));
  measured_ = 0;
}

void MallocCache::start_afresh() {
  floor_ = outside_arena();
  measured_ = 0;
  worked_ = false;
  period_end_ = Clock::now() + kBetweenTrims;
}

}  // namespace shmpool::worker_memory
