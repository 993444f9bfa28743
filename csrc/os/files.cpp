#include "os/files.h"

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "os/os.h"

namespace shmpool::os {
namespace {

[[noreturn]] void fail(int error, const std::string& action) {
  throw std::system_error(error, std::generic_category(), "shmpool could not " + action);
}

}  // namespace

uint64_t process_id() { return getpid(); }

std::vector<std::string> subdirectories(const std::string& path) {
  std::vector<std::string> found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; !error && entry != end;
       entry.increment(error)) {
    if (std::error_code vanished; entry->is_directory(vanished)) found.push_back(entry->path());
  }
  if (error.value() == EMFILE || error.value() == ENFILE) fail(error.value(), "list " + path);
  return found;
}

bool can_reserve_in(const std::string& directory) {
  try {
    File::unlinked_in(directory).reserve(0, 1);
    return true;
  } catch (const std::system_error& error) {
    return error.code().value() != EOPNOTSUPP && error.code().value() != ENOSYS;
  }
}

}  // namespace shmpool::os
