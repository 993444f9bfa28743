// A worker's private memory for large temporaries. Freed memory stays mapped, so that the next
// temporary takes no page faults. The heap places the allocations; memory is counted, kept and
// given back in chunks, each the size of a huge page. docs/internals/worker-memory.md gives the
// policy. Locking: one mutex, which every public function takes, apart from contains().
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "heap/heap.h"
#include "limits/headroom.h"
#include "os/pages.h"
#include "worker_memory/peaks.h"

namespace shmpool::worker_memory {

inline constexpr uint64_t kSmallest = 64 << 10;  // malloc reuses anything smaller well enough
inline constexpr uint64_t kChunk = 2 << 20;
// Past this size glibc always maps fresh pages, so programs count on calloc and realloc not
// touching the memory.
inline constexpr uint64_t kLargestToTouch = 32 << 20;
// A worker that waits for this long is not what holds the job back.
inline constexpr auto kIdle = std::chrono::seconds(1);

enum class Contents : uint8_t { kAny, kZeros };

class Arena {
 public:
  using Clock = std::chrono::steady_clock;
  struct Usage {
    uint64_t total, kept;  // bytes in chunks that may take memory, and in those that are all free
  };

  // `capacity` is a multiple of kChunk. The arena declines every request until it is opened.
  explicit Arena(uint64_t capacity);
  // `cache` is the most freed memory to keep.
  void open(const Headroom& headroom, uint64_t cache);

  // At least kSmallest bytes, page-aligned. Null means that the caller should use malloc.
  void* allocate(uint64_t size, Contents contents) noexcept;
  void free(void* data) noexcept;
  // Copies the first `size` bytes of `data` and frees it, without holding a large one twice.
  void move_out(void* data, void* destination, uint64_t size) noexcept;
  [[nodiscard]] bool contains(const void* data) const { return offset_of(data) < pages_.size(); }
  uint64_t size_of(const void* data) noexcept;
  // Whether allocate() would have to take more memory from the system.
  bool must_grow_for(uint64_t size) noexcept;
  Usage usage() noexcept;

  void end_batch() noexcept;
  void give_back() noexcept;
  // `kept_elsewhere` shares the arena's budget. Returns whether memory is short for both.
  bool release_idle(bool memory_is_short, uint64_t kept_elsewhere, Clock::time_point now) noexcept;

  // A child has no thread that tends the arena, so there it is closed until it is opened again.
  void before_fork() { mutex_.lock(); }
  void after_fork_in_parent() { mutex_.unlock(); }
  void after_fork_in_child();

  // Returns the bytes in chunks that are kept and hold no allocation.
  uint64_t check_invariants();

 private:
  struct Chunk {
    uint32_t users = 0;  // allocations that overlap it
    uint32_t dirty = 0;  // bytes from its start that may not be zero; if none, it is withdrawn
  };
  struct Allocation {
    Heap::Index index;
    bool on_trial;  // it has small pages, in case its owner touches little of it
  };
  struct Period {
    uint64_t most = 0;  // chunks in use at once, but not in an unusual batch
    uint64_t fewest = 0;
  };

  [[nodiscard]] uint64_t offset_of(const void* data) const;
  [[nodiscard]] uint64_t fewest_used() const;
  [[nodiscard]] bool batch_is_unusual() const;
  [[nodiscard]] bool has_room(uint64_t chunks) const;
  [[nodiscard]] std::optional<Range> place_for(uint64_t size) const;
  [[nodiscard]] uint64_t fresh_chunks(Range range) const;
  bool may_grow(uint64_t chunks);
  bool reach(Range range);
  bool expose(Range range);
  void* decline(uint64_t size);
  void occupy(Range range, Contents contents);
  void end_trial(Range whole);
  void withdraw(Range whole);
  void keep_at_most(uint64_t chunks);
  void keep_what_is_needed();
  void keep_nothing();
  void start_period();

  const uint64_t capacity_;
  os::Pages pages_;
  std::mutex mutex_;
  // These two are left uninitialised, so that they take memory only as far as they are used.
  // NOLINTBEGIN(modernize-avoid-c-arrays)
  std::unique_ptr<Heap::Extent[]> extents_;
  std::unique_ptr<Allocation[]> allocations_;  // by offset / kSmallest, which no two share
  // NOLINTEND(modernize-avoid-c-arrays)
  Heap::State state_{};
  Heap heap_;
  std::vector<Chunk> chunks_;

  std::optional<Headroom> headroom_;
  uint64_t cache_ = 0;     // in chunks, as are the next four
  uint64_t exposed_ = 0;   // none past these is dirty, and only one more is mapped
  uint64_t used_ = 0;      // those with users
  uint64_t dirty_ = 0;     // those in use or kept
  uint64_t trusted_;       // how many may be in use before new allocations go on trial
  bool short_ = false;     // memory was short at the last release_idle()
  bool refused_ = false;   // the headroom has refused growth since then
  bool active_ = false;    // something has been allocated since then
  bool has_gaps_ = false;  // something has been freed since keep_nothing()

  uint64_t out_of_reach_ = 0;  // the offset past which the arena has lately been unable to grow
  Peaks peaks_;
  uint64_t peak_ = 0;  // the most chunks that the current batch has had in use
  Period current_, previous_;
  uint64_t batches_ = 0;  // in the current period
  Clock::time_point period_end_, last_active_;
};

}  // namespace shmpool::worker_memory
