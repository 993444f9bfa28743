// What the pool throws besides std::system_error. The Python layer words it for users.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace shmpool {

// A request did not fit. what() names the limit: max_size, cgroup, host, file_system,
// address_space, file_size, blocks or processes.
struct Shortage : std::runtime_error {
  Shortage(const char* limit, uint64_t bound, uint64_t room = 0)
      : std::runtime_error(limit), bound(bound), room(room) {}
  uint64_t bound;        // the limit's value
  uint64_t room;         // how much of it was left
  uint64_t request = 0;  // the size of the block that was asked for, if one was
};

struct StaleHandle : std::runtime_error {
  StaleHandle()
      : std::runtime_error("it was read before, or the process or pipe that owned it is gone") {}
};

// A file is not a pool, or is a pool of another release.
struct ForeignFile : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void invariant(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(std::string("shmpool invariant broken: ") + claim);
}

}  // namespace shmpool
