// Has glibc's malloc keep what a worker frees, and give it back by the arena's rules. Decoders
// allocate there, where no hook sees them. Malloc cannot say how much it keeps, so that is judged
// by how far the worker has grown outside the arena since the heap was last trimmed.
// Locking: one mutex, which every public function takes. It is taken before the arena's.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <optional>

#include "worker_memory/arena.h"
#include "worker_memory/peaks.h"

namespace shmpool::worker_memory {

class MallocCache {
 public:
  using Clock = Arena::Clock;

  explicit MallocCache(Arena& arena) : arena_(arena) {}
  // `cache` is the most freed memory that malloc and the arena may keep together. Returns false,
  // and stays closed, if the user has chosen another allocator or has set malloc's thresholds.
  bool open(std::optional<uint64_t> cache);

  // Whether malloc should serve a request for which the arena would have to grow.
  bool is_better_for(uint64_t size) noexcept;
  // No less than it keeps, since the worker's other growth counts too.
  uint64_t kept() noexcept;

  // Gives back what an unusual sample has freed. It is cheap enough for every large allocation.
  void look() noexcept;
  void end_batch() noexcept;
  void give_back() noexcept;
  void release_idle(bool memory_is_short, Clock::time_point now) noexcept;

  // As with the arena, a child has no thread that gives its memory back, so there it is closed.
  void before_fork() { mutex_.lock(); }
  void after_fork_in_parent() { mutex_.unlock(); }
  void after_fork_in_child();

 private:
  [[nodiscard]] int64_t outside_arena() const;
  uint64_t measure();
  bool keeps_too_much();
  void trim_if_unusual(Clock::time_point now);
  void set_thresholds() const;
  void trim();
  void start_afresh();

  Arena& arena_;
  std::mutex mutex_;
  std::optional<uint64_t> cache_;
  bool open_ = false;
  bool short_ = false;       // memory was short at the last release_idle()
  bool active_ = false;      // a batch has ended since then
  bool hides_need_ = false;  // the current batch began with more than the slack kept
  uint64_t batches_ = 0;     // begun in this period; end_batch() is also called before the first
  bool worked_ = false;      // the worker has been busy since start_afresh()
  int64_t floor_ = 0;        // outside_arena() at start_afresh()
  uint64_t measured_ = 0;    // the last result of measure()
  uint64_t peak_ = 0;        // its largest in the current batch
  uint64_t allocated_ = 0;   // the bytes in malloc's blocks at start_afresh()
  Peaks peaks_;

  std::chrono::nanoseconds cpu_time_{};  // the process's, at the last release_idle()
  Clock::time_point last_active_, next_look_, next_trim_, period_end_;
};

}  // namespace shmpool::worker_memory
