#include "os/process_state.h"

#include <dlfcn.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <sstream>

#include "os/os.h"

namespace shmpool::os {

SignalsBlocked::SignalsBlocked() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before_);
}

SignalsBlocked::~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

bool are_in_one_binary(const void* first, const void* second) {
  Dl_info one{};
  Dl_info other{};
  return dladdr(first, &one) != 0 && dladdr(second, &other) != 0 &&
         one.dli_fbase == other.dli_fbase;
}

std::optional<int> signal_handled_outside(const void* trusted) {
  constexpr std::array kFaults{SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGSYS};
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action{};
    if (std::ranges::count(kFaults, number) != 0 || sigaction(number, nullptr, &action) != 0) {
      continue;
    }
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) continue;
    if (!are_in_one_binary(reinterpret_cast<const void*>(action.sa_handler), trusted)) {
      return number;
    }
  }
  return {};
}

std::vector<std::string> other_threads() {
  // The ids in /proc may be those of another namespace than gettid's.
  const auto own = std::filesystem::read_symlink("/proc/thread-self").filename();
  std::vector<std::string> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task")) {
    if (entry.path().filename() != own) found.push_back(entry.path());
  }
  return found;
}

ThreadWait wait_of(const std::string& thread) {
  const std::string line = read_text(thread + "/syscall").value_or("");
  if (line.starts_with("running")) return ThreadWait::kRunning;
  int64_t call = -1;
  uint64_t address = 0;
  uint64_t operation = 0;
  uint64_t value = 0;
  uint64_t timeout = 0;
  std::istringstream words(line);
  if (!(words >> call >> std::hex >> address >> operation >> value >> timeout)) {
    return ThreadWait::kOther;
  }
  const uint32_t command = static_cast<uint32_t>(operation) & ~uint32_t{FUTEX_CLOCK_REALTIME};
  const bool is_private_wait =
      command == FUTEX_WAIT_PRIVATE || command == FUTEX_WAIT_BITSET_PRIVATE;
  if (call != SYS_futex || !is_private_wait) return ThreadWait::kOther;
  return timeout == 0 ? ThreadWait::kUntilWoken : ThreadWait::kUntilWokenOrDue;
}

uint64_t thread_page_faults() {
  rusage used{};
  getrusage(RUSAGE_THREAD, &used);
  return used.ru_minflt;
}

uint64_t usable_cpus() {
  cpu_set_t cpus;
  // The call fails only where there are more CPUs than the set has room for.
  return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : CPU_SETSIZE;
}

}  // namespace shmpool::os
