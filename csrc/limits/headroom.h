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

struct Cgroups {
  bool v1 = false;
  std::vector<std::string> directories;  // of a process's cgroup and its ancestors, innermost first
};

struct MemoryLimit {
  uint64_t limit = 0;
  uint64_t available = 0;  // page cache counts as available, shared memory does not
  std::string source;      // the file that gives the limit
  bool throttles = false;  // it is memory.high, past which the kernel slows the job and kills none
  // How much is counted as used though the kernel may be able to take it back, and what that is.
  uint64_t doubtful = 0;
  const char* doubt = nullptr;
};

class Headroom {
 public:
  // `root` is where proc/ and sys/ are found. With `check` off the figures are still reported,
  // but nothing is refused or given back because of them.
  explicit Headroom(std::string root = "", bool check = true, Cgroups cgroups = {});

  [[nodiscard]] MemoryLimit host() const;
  // The tightest of this process's cgroup and its ancestors, if any has a limit.
  [[nodiscard]] std::optional<MemoryLimit> cgroup() const;
  // Whichever of those two has less left.
  [[nodiscard]] MemoryLimit tightest() const;
  // Kills so far in this cgroup, or on the host if there is no limit; nothing if not counted.
  [[nodiscard]] std::optional<uint64_t> oom_kills() const;

  // Throws Shortage unless `size` more bytes fit with a margin to spare. `whole` is the size of
  // the reservation that they are part of.
  void require(uint64_t size, uint64_t whole) const;
  // The largest `size` that require() lets through; os::kUnlimited with the check off.
  [[nodiscard]] uint64_t spare(uint64_t whole) const;
  // Whether a limit is so near that caches should be given back at once. It is cheap enough to
  // poll, and false if the figures cannot be read.
  [[nodiscard]] bool is_short() const;

  // fallocate in checked steps: other processes may be taking the same memory.
  void reserve(const os::File& file, uint64_t offset, uint64_t size, uint64_t whole) const;

 private:
  [[nodiscard]] uint64_t spare_under(const MemoryLimit& room, uint64_t whole) const;

  std::string root_;
  bool check_;
  Cgroups cgroups_;
  uint64_t ranks_ = 1;
};

}  // namespace shmpool
