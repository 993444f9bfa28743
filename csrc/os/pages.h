// Private memory that is handled in pages, for a worker's arena. Only the constructor throws,
// since the rest is called from inside allocators.
// Locking: none of its own.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shmpool::os {

// A reserved range of addresses that starts on a multiple of `alignment` and prefers huge pages.
// It is inaccessible until exposed, so that neither mlockall nor strict overcommit pays for it.
class Pages {
 public:
  Pages(uint64_t size, uint64_t alignment);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  [[nodiscard]] std::byte* at(uint64_t offset) const { return start_ + offset; }
  [[nodiscard]] bool expose(uint64_t offset, uint64_t size) const;
  // Returns the pages to the system, after which they read as zeros. Locked pages refuse.
  bool discard(uint64_t offset, uint64_t size) const;
  // Only advice: a kernel may have no huge pages.
  void prefer_huge(uint64_t offset, uint64_t size, bool huge) const;
  // How many of these bytes are in memory.
  [[nodiscard]] uint64_t resident(uint64_t offset, uint64_t size) const;

 private:
  uint64_t mapped_size_;
  void* mapped_;
  std::byte* start_;
};

}  // namespace shmpool::os
