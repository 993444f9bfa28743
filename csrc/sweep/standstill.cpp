#include "sweep/standstill.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <chrono>
#include <optional>
#include <string>
#include <system_error>
#include <thread>

#include "limits/text.h"

namespace shmpool::sweep {
namespace {

using namespace std::chrono_literals;
using os::ThreadWait;

// The threads of BLAS and OpenMP spin for up to 200 ms after their work, and only then sleep.
constexpr auto kLongestSpin = 300ms;
constexpr const char* kBusyThread = "another thread of the worker may be writing to memory";

struct Thread {
  std::string path;
  bool is_ours;
  uint64_t switches;  // how often it has left a CPU
};

// The number on one line of a file such as /proc/self/status.
std::optional<uint64_t> figure(const std::string& status, const std::string& name) {
  const size_t at = status.find("\n" + name + ":");
  if (at == std::string::npos) return {};
  return text::number(std::string_view(status).substr(at + name.size() + 2));
}

Thread look_at(const std::string& path) {
  const std::string status = text::of(path + "/status");
  return {.path = path,
          .is_ours = status.starts_with(std::string("Name:\t") + os::kThreadName + "\n"),
          .switches = figure(status, "voluntary_ctxt_switches").value_or(0) +
                      figure(status, "nonvoluntary_ctxt_switches").value_or(0)};
}

// False if it may soon be. The only timed wait of shmpool's threads is made without a lock.
bool is_at_rest(const Thread& thread) {
  const ThreadWait wait = os::wait_of(thread.path);
  if (thread.is_ours) return wait == ThreadWait::kUntilWokenOrDue;
  if (wait != ThreadWait::kUntilWoken && wait != ThreadWait::kRunning) throw Unsafe(kBusyThread);
  return wait == ThreadWait::kUntilWoken;
}

// Each thread is looked at before the threads are counted, and again afterwards. One that rests
// both times and has not left a CPU in between was at rest when they were counted.
bool all_are_at_rest(const void* interpreter) try {
  std::vector<Thread> threads;
  for (const auto& path : os::other_threads()) threads.push_back(look_at(path));
  const bool are_ours = std::ranges::all_of(threads, &Thread::is_ours);
  if (!are_ours && !std::ranges::all_of(threads, is_at_rest)) return false;
  if (figure(text::of("/proc/self/status"), "Threads") != threads.size() + 1) return false;
  if (are_ours) {
    return std::ranges::all_of(threads, [](auto& thread) { return look_at(thread.path).is_ours; });
  }
  const auto has_not_run = [](const Thread& thread) {
    return is_at_rest(thread) && look_at(thread.path).switches == thread.switches;
  };
  if (!std::ranges::all_of(threads, has_not_run)) return false;
  if (const auto number = os::signal_handled_outside(interpreter)) {
    throw Unsafe("native code handles signal " + std::to_string(*number) +
                 ", and may do so on another thread of the worker");
  }
  return true;
} catch (const std::system_error& error) {
  if (error.code().value() != ESRCH) throw;
  return false;  // A thread has ended while its file was open.
}

}  // namespace

Standstill::Standstill(const void* interpreter) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestSpin;
  for (auto pause = 200us; !all_are_at_rest(interpreter); pause = std::min(2 * pause, 10000us)) {
    if (std::chrono::steady_clock::now() > deadline) throw Unsafe(kBusyThread);
    std::this_thread::sleep_for(pause);
  }
  const std::string status = text::of("/proc/self/status");
  if (figure(status, "VmLck") != 0 || figure(status, "VmPin") != 0) {
    throw Unsafe("the worker has locked or pinned memory");
  }
  ranges_ = os::mapped_ranges("/proc/self");
  if (ranges_.empty()) throw Unsafe("/proc/self/maps cannot be read");
  if (std::ranges::any_of(ranges_, &os::MappedRange::is_io_ring)) {
    throw Unsafe("the worker uses io_uring or Linux AIO, which write to memory at any time");
  }
}

bool Standstill::is_plain_memory(std::span<const std::byte> bytes) const {
  const auto start = std::bit_cast<uintptr_t>(bytes.data());
  const auto found = std::ranges::upper_bound(ranges_, start, {}, &os::MappedRange::end);
  return found != ranges_.end() && found->start <= start && start + bytes.size() <= found->end &&
         found->is_private_data && !found->has_file;
}

}  // namespace shmpool::sweep
