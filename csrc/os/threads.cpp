// The clocks, and the system calls of the threads that shmpool runs beside the program's.
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <ctime>

#include "os/os.h"

namespace shmpool::os {
namespace {

std::chrono::nanoseconds time_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

std::chrono::nanoseconds process_cpu_time() { return time_on(CLOCK_PROCESS_CPUTIME_ID); }
std::chrono::nanoseconds thread_cpu_time() { return time_on(CLOCK_THREAD_CPUTIME_ID); }
uint64_t now() { return time_on(CLOCK_MONOTONIC).count(); }

int process_id() { return getpid(); }
int thread_id() { return static_cast<int>(syscall(SYS_gettid)); }
bool thread_exists(int id) { return syscall(SYS_tgkill, getpid(), id, 0) == 0; }

bool start_thread(void* (*run)(void*)) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  const bool started = pthread_create(&thread, nullptr, run, nullptr) == 0;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (!started) return false;
  pthread_setname_np(thread, "shmpool-helper");
  pthread_detach(thread);
  return true;
}

}  // namespace shmpool::os
