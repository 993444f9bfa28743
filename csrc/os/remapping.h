// The system calls that put a file's pages in the place of private ones. A failure throws
// std::system_error, as in os.h, and leaves every byte as it was.
// Locking: none. The caller must keep all writers away from the memory that it passes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "os/os.h"

namespace shmpool::os {

// A mapping that is unmapped with the object.
class OwnedMapping {
 public:
  // Zeros that this process shares with the children that it forks.
  static OwnedMapping shared_with_forks(uint64_t size);
  // A part of `file`. A write goes to a copy of the page that only this process sees.
  static OwnedMapping copy_on_write(const File& file, uint64_t offset, uint64_t size);

  OwnedMapping(const OwnedMapping&) = delete;
  OwnedMapping& operator=(const OwnedMapping&) = delete;
  ~OwnedMapping();

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  // Takes the place of the private memory at `target`, which must hold the same bytes, in one
  // step. Whoever owns `target` then owns the mapping.
  void move_over(std::byte* target);

 private:
  OwnedMapping(uint64_t size, int flags, int fd, uint64_t offset);

  std::span<std::byte> bytes_;
};

// Frees this process's copies of pages in a copy-on-write mapping, which then show the file again.
void revert_to_file(std::span<std::byte> pages);
void read_whole(int fd, uint64_t offset, std::span<std::byte> into);
// Unlike a store through a mapping, this cannot end in a bus error.
void write_whole(const File& file, uint64_t offset, std::span<const std::byte> bytes);

}  // namespace shmpool::os
