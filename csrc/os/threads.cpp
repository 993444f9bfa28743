#include "os/threads.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>
#include <utility>

namespace shmpool::os {

int thread_id() { return static_cast<int>(syscall(SYS_gettid)); }

bool thread_exists(int id) { return syscall(SYS_tgkill, getpid(), id, 0) == 0; }

uint64_t thread_time() {
  timespec used{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return (used.tv_sec * std::nano::den) + used.tv_nsec;
}

bool write_at(const File& file, uint64_t offset, std::string_view bytes) {
  if (!file.intact()) return false;
  const auto count = pwrite(file.number(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
  return std::cmp_equal(count, bytes.size());
}

}  // namespace shmpool::os
