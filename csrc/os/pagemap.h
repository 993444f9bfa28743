// What the kernel says of a process's mappings, and of each page in them. A failure throws
// std::system_error, as in os.h.
// Locking: none.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "os/os.h"

namespace shmpool::os {

// One line of /proc/PID/maps.
struct MappedRange {
  uintptr_t start, end;
  bool is_private_data;  // it can be read and written, cannot be run, and is not shared
};

// In order of address. `process` is a directory such as /proc/self. None if it cannot be read.
std::vector<MappedRange> mapped_ranges(const std::string& process);

// One entry of /proc/PID/pagemap.
class PageState {
 public:
  // It is in memory and is no page of a file.
  [[nodiscard]] bool is_anonymous() const { return (bits_ & (kPresent | kOfFile)) == kPresent; }
  // It is anonymous, and no other process has it. A fork makes this false for every page.
  [[nodiscard]] bool is_exclusive() const { return is_anonymous() && (bits_ & kExclusive) != 0; }

 private:
  static constexpr uint64_t kPresent = uint64_t{1} << 63U, kOfFile = uint64_t{1} << 61U,
                            kExclusive = uint64_t{1} << 56U;
  uint64_t bits_ = 0;
};

class PageMap {
 public:
  explicit PageMap(const std::string& process);

  // Fills `into` for the pages from `start` on. A process that has ended has no pages.
  void read(uintptr_t start, std::span<PageState> into) const;

 private:
  File file_;
};

}  // namespace shmpool::os
