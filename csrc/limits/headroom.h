// How much memory is left, and reservations that stop short of it. At a cgroup's limit fallocate
// calls the OOM killer instead of failing, so asking first is the only way to get an error.
// Locking: none; a Headroom never changes after construction.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "os/os.h"

namespace shmpool {

struct MemoryLimit {
  uint64_t limit = 0;
  uint64_t available = 0;  // page cache counts as available, shared memory does not
  std::string source;      // the file that gives the limit
};

class Headroom {
 public:
  // `root` is where proc/ and sys/ are found.
  explicit Headroom(std::string root = "");

  [[nodiscard]] MemoryLimit host() const;
  // The tightest of this process's cgroup and its ancestors, if any has a limit.
  [[nodiscard]] std::optional<MemoryLimit> cgroup() const;
  // Kills so far in this cgroup, or on the host if there is no limit; nothing if not counted.
  [[nodiscard]] std::optional<uint64_t> oom_kills() const;

  // Throws Shortage unless `size` more bytes fit with a margin to spare. `whole` is the size of
  // the reservation that they are part of.
  void require(uint64_t size, uint64_t whole) const;
  // fallocate in checked steps: other processes may be taking the same memory.
  void reserve(const os::File& file, uint64_t offset, uint64_t size, uint64_t whole) const;
  // A fully reserved memfd, for what is shared outside the pool.
  [[nodiscard]] os::File reserved_file(uint64_t size) const;

 private:
  std::string root_;
  bool v1_ = false;
  std::vector<std::string> groups_;  // directories, innermost first
  uint64_t ranks_ = 1;
};

}  // namespace shmpool
