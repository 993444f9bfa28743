// The bytes that a tensor or an array sees within its storage, and how to copy only those.
// Locking: none; it has no state but its arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "heap/heap.h"

namespace shmpool {

struct Strided {
  struct Axis {
    int64_t size, stride;  // the stride is in bytes
  };

  uint64_t offset = 0;
  uint64_t item_size = 1;
  std::vector<Axis> axes;

  [[nodiscard]] uint64_t nbytes() const;
  // From the first byte seen to the last. Like what follows, it needs strides that are not
  // negative.
  [[nodiscard]] Range span() const;
  // The same bytes in the order of their addresses, without the axes that only repeat them.
  [[nodiscard]] Strided in_memory_order() const;
  // A view of the same shape whose gaps are as short as they can be, while contiguous(), reshape()
  // and view() still copy, alias or fail as they do for this one. The axes must not interleave.
  [[nodiscard]] Strided with_shortest_gaps() const;

  // Copies the elements, last axis fastest, from the storage at `base`.
  void gather(const std::byte* base, std::byte* into) const;
  // Copies them to the elements of `placed`, which has the same shape, and zeroes its gaps.
  void copy_to(const Strided& placed, const std::byte* base, std::byte* into) const;
};

// Whether some byte of `span` is seen twice, or the axes of one view interleave, so that it might
// be. The views are in memory order.
bool overlap(std::span<const Strided> views, Range span);

}  // namespace shmpool
