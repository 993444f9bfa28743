// Private memory that is handled in pages, for a worker's arena. Of Pages only the constructor
// throws, since the rest is called from inside allocators.
// Locking: none of its own.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shmpool::os {

// False if the user has said no, with NUMPY_MADVISE_HUGEPAGE=0 or the host's setting "never".
bool huge_pages_are_wanted();
// How many of these bytes, which start on a page, are in memory.
uint64_t resident_bytes(std::byte* start, uint64_t size);

// A reserved range of addresses that starts on a multiple of `alignment`. It prefers huge pages if
// they are wanted. It is inaccessible until exposed, so that neither mlockall nor strict overcommit
// pays for it.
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
  // Discards them, and stops them from counting against ulimit -d and strict overcommit. They can
  // be read, but not written until they are exposed again.
  [[nodiscard]] bool withdraw(uint64_t offset, uint64_t size) const;
  // This lasts until they are withdrawn.
  void avoid_huge(uint64_t offset, uint64_t size) const;

 private:
  void prefer_huge(uint64_t offset, uint64_t size) const;

  bool huge_ = huge_pages_are_wanted();
  uint64_t mapped_size_;
  void* mapped_;
  std::byte* start_;
};

}  // namespace shmpool::os
