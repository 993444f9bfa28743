// Large page-aligned blocks from malloc. posix_memalign would leave scraps on both sides of each,
// which glibc then caches for good, and which split its free memory into pieces too small to reuse.
// Locking: none. A block's place in the table belongs to whoever has the block.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "worker_memory/arena.h"

namespace shmpool::worker_memory {

class HeapBlocks {
 public:
  // Null if the table is full, or if malloc fails.
  void* allocate(uint64_t size, Contents contents) noexcept;
  // 0 and false mean that the pointer did not come from here.
  uint64_t size_of(const void* data) noexcept;
  bool free(void* data) noexcept;

 private:
  struct Entry {
    std::atomic<const void*> data;  // null if the entry is free
    void* allocation;
    uint64_t size;
  };

  Entry* find(const void* data);

  std::array<Entry, 16> entries_{};  // they are for temporaries, of which few live at once
};

}  // namespace shmpool::worker_memory
