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
  uint64_t bound;  // the limit's value
  uint64_t room;   // how much of it was left
};

struct StaleHandle : std::runtime_error {
  StaleHandle()
      : std::runtime_error(
            "the handle was read before, belongs to another pool, or its sender has exited") {}
};

inline void invariant(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(std::string("shmpool invariant broken: ") + claim);
}

}  // namespace shmpool
