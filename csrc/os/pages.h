// Private memory: a worker's arena, and mappings of datasets. Only the constructors throw, since
// the rest is called from inside allocators.
// Locking: the caller's, but any thread may call at() and size().
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

namespace shmpool::os {

// False if the user has said no, with NUMPY_MADVISE_HUGEPAGE=0 or the host's setting "never".
bool huge_pages_are_wanted();
// How many of these bytes, which start on a page, are in memory.
uint64_t resident_bytes(std::byte* start, uint64_t size);

// A range of addresses that starts on a multiple of `unit`, and grows and shrinks in place. It
// starts with one unit, where there is room for `capacity` bytes. That room is not reserved, since
// it would count against ulimit -v. New pages are withdrawn, and prefer huge pages if those are
// wanted.
class Pages {
 public:
  Pages(uint64_t capacity, uint64_t unit);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  [[nodiscard]] std::byte* at(uint64_t offset) const { return start_ + offset; }
  [[nodiscard]] uint64_t size() const { return size_; }
  // Fails if another mapping is in the way, or if the process may map no more.
  [[nodiscard]] bool grow_to(uint64_t size);
  void shrink_to(uint64_t size);
  [[nodiscard]] bool expose(uint64_t offset, uint64_t size) const;
  // Returns the pages to the system, after which they read as zeros. Locked pages refuse.
  // What lies past size() belongs to others, and is left alone.
  bool discard(uint64_t offset, uint64_t size) const;
  // Discards them, and stops them from counting against ulimit -d and strict overcommit. They can
  // be read, but not written until they are exposed again.
  [[nodiscard]] bool withdraw(uint64_t offset, uint64_t size) const;
  // This lasts until they are withdrawn.
  void avoid_huge(uint64_t offset, uint64_t size) const;

 private:
  void prefer_huge(uint64_t offset, uint64_t size) const;

  bool huge_ = huge_pages_are_wanted();
  std::byte* start_ = nullptr;
  std::atomic<uint64_t> size_ = 0;
};

// `size` bytes of a file from `start` on. It shares the file's pages, but a write goes to a copy of
// the page that only this process sees. It keeps no descriptor, and is left out of core dumps.
class PrivateMapping {
 public:
  PrivateMapping(int fd, uint64_t start, uint64_t size, bool writable, bool populate);
  PrivateMapping(const PrivateMapping&) = delete;
  ~PrivateMapping();

  [[nodiscard]] std::span<std::byte> bytes() const { return pages_.subspan(lead_); }
  const bool is_writable;

 private:
  uint64_t lead_;  // the bytes of the first page that come before `start`
  std::span<std::byte> pages_;
};

}  // namespace shmpool::os
