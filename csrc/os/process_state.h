// This process's signals, threads and page faults. A failure throws std::system_error, as in os.h.
// Locking: none.
#pragma once

#include <csignal>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shmpool::os {

// While one exists, no signal handler runs on the thread that made it.
class SignalsBlocked {
 public:
  SignalsBlocked();
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked();

 private:
  sigset_t before_{};
};

// Whether both addresses lie in one executable or shared library.
bool are_in_one_binary(const void* first, const void* second);
// A signal whose handler is not in the binary that holds `trusted`. Those that report a thread's
// own fault, such as SIGSEGV, do not count.
std::optional<int> signal_handled_outside(const void* trusted);

// The directories in /proc of this process's threads, without the caller's.
std::vector<std::string> other_threads();

enum class ThreadWait : uint8_t {
  kRunning,
  kUntilWoken,       // on a futex that only a thread of this process can wake
  kUntilWokenOrDue,  // the same, with a time-out
  kOther,            // in any other system call, or the kernel does not say
};
ThreadWait wait_of(const std::string& thread);

// The minor page faults of the calling thread so far.
uint64_t thread_page_faults();
// How many CPUs this process may run on.
uint64_t usable_cpus();

}  // namespace shmpool::os
