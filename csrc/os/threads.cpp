#include "os/threads.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>
#include <utility>

namespace shmpool::os {
namespace {

std::chrono::nanoseconds time_on(clockid_t clock,
                                 int (*ask)(clockid_t, timespec*) = clock_gettime) {
  timespec time{};
  ask(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

std::chrono::nanoseconds process_cpu_time() { return time_on(CLOCK_PROCESS_CPUTIME_ID); }
std::chrono::nanoseconds thread_cpu_time() { return time_on(CLOCK_THREAD_CPUTIME_ID); }
uint64_t coarse_now() { return time_on(CLOCK_MONOTONIC_COARSE).count(); }
uint64_t coarse_tick() { return time_on(CLOCK_MONOTONIC_COARSE, clock_getres).count(); }

int thread_id() { return static_cast<int>(syscall(SYS_gettid)); }

bool thread_exists(int id) { return syscall(SYS_tgkill, getpid(), id, 0) == 0; }

bool write_at(const File& file, uint64_t offset, std::string_view bytes) {
  if (!file.intact()) return false;
  const auto count = pwrite(file.number(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
  return std::cmp_equal(count, bytes.size());
}

}  // namespace shmpool::os
