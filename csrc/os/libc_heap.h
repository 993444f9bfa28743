// The heap behind glibc's malloc, and the figures by which its size is judged. Nothing here throws.
// Locking: none of its own. Most of these take malloc's locks.
#pragma once

#include <cstdint>

namespace shmpool::os {

// Left to itself, glibc raises its threshold for mapping up to this, and that for trimming to twice
// as much.
inline constexpr uint64_t kLargestAutomaticThreshold = 32 << 20;

struct MallocUsage {
  uint64_t in_heap, free_in_heap, mapped;  // bytes
  uint64_t mappings;                       // blocks that have one of their own
};

// That of glibc's malloc, even if the program uses another. It visits every gap in the heap.
MallocUsage malloc_usage();
// Whether malloc is glibc's, and neither the environment nor the program has set its thresholds.
// Setting them with set_malloc_thresholds() does not change the answer.
bool malloc_is_untuned();
// Requests from `mapped` on get a mapping of their own, and the heap shrinks once `trimmed` bytes
// are free at its end.
void set_malloc_thresholds(uint64_t mapped, uint64_t trimmed);
// Leaves gaps in the heap that only small blocks fit. Without them, a small block that lives long
// can land between large ones, whose memory then never joins up again.
void make_room_for_small_blocks();
// Returns the heap's free pages to the system.
void trim_malloc();
// Whether malloc would now serve `size` bytes from pages that are mostly in memory.
bool malloc_has_resident(uint64_t size);

}  // namespace shmpool::os
