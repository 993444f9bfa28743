// What the pool throws. The Python layer words a Shortage and a StaleHandle for users.
#pragma once

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>

namespace shmpool {

// A request did not fit. what() names the limit: max_size, cgroup, host, file_system,
// address_space (RLIMIT_AS), file_size (RLIMIT_FSIZE), largest_pool, blocks or processes.
struct Shortage : std::runtime_error {
  Shortage(const char* limit, uint64_t bound, uint64_t room = 0, uint64_t request = 0)
      : std::runtime_error(limit), bound(bound), room(room), request(request) {}
  uint64_t bound;    // the limit's value
  uint64_t room;     // how much of it was left
  uint64_t request;  // the size of the block that was asked for, if one was
};

struct StaleHandle : std::runtime_error {
  StaleHandle()
      : std::runtime_error("it was read before, or the process or pipe that owned it is gone") {}
};

// A file is not a pool, or is a pool of another release.
struct ForeignFile : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] inline void fail_to(int error, const std::string& action) {
  const char* limit = error == EMFILE ? "ulimit -n" : "the machine's fs.file-max, not ulimit -n";
  const std::string words =
      error == EMFILE || error == ENFILE
          ? std::string("open a file, for want of descriptors (raise ") + limit + ")"
          : action;
  throw std::system_error(error, std::generic_category(), "shmpool could not " + words);
}

inline void invariant(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(std::string("shmpool invariant broken: ") + claim);
}

}  // namespace shmpool
