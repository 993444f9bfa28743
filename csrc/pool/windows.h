// This process's mappings of a pool's payload. Address space is a resource, which a sandbox limits
// with RLIMIT_AS, so a part of the payload is mapped only when a block in it is first used.
//
// A window maps whole slabs, on a huge page's boundary. A block lies within one window and pins its
// slabs there, so its address does not change while it is held. Windows overlap where a block did
// not fit an earlier one. Slabs with no pin are idle. They stay mapped, so that a job which reuses
// its blocks makes no system call, until there are more of them than allowance().
// Locking: every call needs holds_mutex().
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "pool/segment.h"

namespace shmpool {

class Windows {
 public:
  explicit Windows(const Segment& segment) : segment_(segment) {}

  // Returns the address of a range that is not empty, or null if no window covers it.
  std::byte* pin(Range range) noexcept;
  void unpin(const std::byte* address, uint64_t size) noexcept;
  // Maps a window that covers the range. A `tight` one has nothing but the range's own slabs.
  void open(Range range, bool tight);

  // Unmaps the idle slabs.
  void close_idle() noexcept;
  void close_idle_if_many() noexcept;

 private:
  struct Window {
    Range range;
    os::Mapping mapping;
    std::vector<uint32_t> pins;  // for each slab

    [[nodiscard]] bool is_idle() const;
    // The slab at which to split off a run of idle ones, or 0 if there is none. A run in the middle
    // counts only if it has `least` slabs, because unmapping it takes one more mapping.
    [[nodiscard]] size_t first_cut(size_t least) const;
  };

  [[nodiscard]] uint64_t allowance() const noexcept;
  [[nodiscard]] Range widened(Range slabs, uint64_t reach) const;
  Range absorb_idle(Range slabs);
  void recount() noexcept;

  const Segment& segment_;
  std::vector<Window> windows_;  // the largest first, so that those which it covers fall idle
  uint64_t mapped_bytes_ = 0, idle_bytes_ = 0;
  uint64_t next_check_ = 0;  // the number of idle bytes at which unpin() checks the allowance
};

}  // namespace shmpool
