#include "sweep/budget.h"

#include <algorithm>
#include <utility>

#include "limits/text.h"
#include "os/os.h"
#include "os/process_state.h"

namespace shmpool::sweep {
namespace {

constexpr double kShare = 0.03;

}  // namespace

uint64_t own_time() {
  const auto times = text::split(text::of("/proc/thread-self/schedstat"), ' ');
  return os::now() - (times.size() > 1 ? text::number(times[1]).value_or(0) : 0);
}

// An idle worker's time is free only as far as there is a CPU for it beside the trainer's.
Budget::Budget(uint64_t workers)
    : idle_weight_(
          std::min(1.0, static_cast<double>(os::usable_cpus() - 1) / static_cast<double>(workers))),
      counted_until_(own_time()) {}

void Budget::earn() {
  const uint64_t now = std::max(own_time(), counted_until_);
  const uint64_t passed = now - std::exchange(counted_until_, now);
  const uint64_t idle = std::min(passed, std::exchange(idle_, 0));
  const double usable =
      static_cast<double>(passed - idle) + (idle_weight_ * static_cast<double>(idle));
  left_ += static_cast<int64_t>(kShare * usable);
}

void Budget::forgive_debt() { left_ = std::max<int64_t>(left_, 0); }

}  // namespace shmpool::sweep
