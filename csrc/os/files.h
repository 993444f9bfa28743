// System calls about directories, sealed files and private mappings. A failure throws
// std::system_error, as in os.h. Locking: none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace shmpool::os {

// The paths of the directories in `path`; none if it is absent or not ours to read.
std::vector<std::string> subdirectories(const std::string& path);
// False if the file system of `directory` has no fallocate. Other failures, such as a full disk,
// are left for the real reservation to report.
bool can_reserve_in(const std::string& directory);

// Returns a close-on-exec descriptor that the caller owns.
int sealable_memfd(const char* name);

// After this, no process can change the file's bytes or its size.
void seal(int fd);
bool is_sealed(int fd);

// `size` bytes of a file from `start` on. It shares the file's pages, but a write goes to a copy of
// the page that only this process sees. It keeps no descriptor, and is left out of core dumps.
class PrivateMapping {
 public:
  struct Options {
    bool writable = false;
    bool populate = false;  // maps every page at once
  };

  PrivateMapping(int fd, uint64_t start, uint64_t size, Options options);
  PrivateMapping(const PrivateMapping&) = delete;
  PrivateMapping& operator=(const PrivateMapping&) = delete;
  ~PrivateMapping();

  [[nodiscard]] std::span<std::byte> bytes() const { return pages_.subspan(lead_); }
  [[nodiscard]] bool is_writable() const { return is_writable_; }

 private:
  uint64_t lead_;  // the bytes of the first page that come before `start`
  bool is_writable_;
  std::span<std::byte> pages_;
};

}  // namespace shmpool::os
