// System calls about directories and sealed files. A failure throws std::system_error, as in os.h.
// Locking: none.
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

// The first `size` bytes of a sealed file. The mapping keeps no descriptor, and is left out of
// core dumps. `populate` maps every page at once.
class SealedMapping {
 public:
  SealedMapping(int fd, uint64_t size, bool populate);
  SealedMapping(const SealedMapping&) = delete;
  SealedMapping& operator=(const SealedMapping&) = delete;
  ~SealedMapping();

  [[nodiscard]] std::span<const std::byte> bytes() const {
    return {static_cast<const std::byte*>(start_), size_};
  }

 private:
  void* start_;
  uint64_t size_;
};

}  // namespace shmpool::os
