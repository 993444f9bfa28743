// System calls about directories. A failure throws std::system_error, as in os.h.
// Locking: none.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shmpool::os {

uint64_t process_id();

// The paths of the directories in `path`; none if it is absent or not ours to read.
std::vector<std::string> subdirectories(const std::string& path);
// False if the file system of `directory` has no fallocate. Other failures, such as a full disk,
// are left for the real reservation to report.
bool can_reserve_in(const std::string& directory);

}  // namespace shmpool::os
