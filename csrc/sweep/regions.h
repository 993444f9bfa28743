// The regions in which Python keeps its small objects. CPython calls them arenas.
// Locking: one mutex, since interpreters with a GIL each may allocate at once. A fork takes it too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace shmpool::sweep {

struct Region {
  std::span<std::byte> bytes;
  uint64_t serial;  // tells it from a later region at the same address
};

namespace regions {

// Both ignore what is too small to be worth a mapping, such as the chunks of Python's stack.
void note_allocated(void* start, size_t size) noexcept;
void note_freed(void* start, size_t size) noexcept;

// In order of address.
std::vector<Region> all();
bool is_live(const Region& region);

}  // namespace regions
}  // namespace shmpool::sweep
