#include "os/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "os/errors.h"
#include "os/os.h"

namespace shmpool::os {
namespace {

constexpr unsigned kAllSeals = F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL;

}  // namespace

std::vector<std::string> subdirectories(const std::string& path) {
  std::vector<std::string> found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; !error && entry != end;
       entry.increment(error)) {
    if (std::error_code vanished; entry->is_directory(vanished)) found.push_back(entry->path());
  }
  if (error.value() == EMFILE || error.value() == ENFILE) fail_to(error.value(), "list " + path);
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

int sealable_memfd(const char* name) {
  const int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (fd < 0) fail_to(errno, "create a memfd");
  return fd;
}

void seal(int fd) {
  if (fcntl(fd, F_ADD_SEALS, kAllSeals) != 0) fail_to(errno, "seal a memfd");
}

bool is_sealed(int fd) {
  const int seals = fcntl(fd, F_GET_SEALS);
  if (seals < 0) fail_to(errno, "read a memfd's seals");
  return (static_cast<unsigned>(seals) & kAllSeals) == kAllSeals;
}

// Before Linux 6.7 a sealed file refuses even a read-only MAP_SHARED. A private mapping that is
// never written shares its pages just the same.
PrivateMapping::PrivateMapping(int fd, uint64_t start, uint64_t size, Options options)
    : lead_(start % static_cast<uint64_t>(getpagesize())), is_writable_(options.writable) {
  // Without MAP_NORESERVE, the kernel refuses a writable mapping that is larger than memory.
  const int flags =
      options.populate ? MAP_PRIVATE | MAP_NORESERVE | MAP_POPULATE : MAP_PRIVATE | MAP_NORESERVE;
  void* first = mmap(nullptr, lead_ + size, is_writable_ ? PROT_READ | PROT_WRITE : PROT_READ,
                     flags, fd, static_cast<off_t>(start - lead_));
  if (first == MAP_FAILED) {
    const int error = errno;
    fail_to(error, "map " + std::to_string(size) +
                       " bytes of a SharedList or a dataset (is ulimit -v or ulimit -d low?)");
  }
  pages_ = {static_cast<std::byte*>(first), lead_ + size};
  madvise(first, pages_.size(), MADV_DONTDUMP);
}

PrivateMapping::~PrivateMapping() { munmap(pages_.data(), pages_.size()); }

}  // namespace shmpool::os
