// The time that a worker may spend on sweeps: a fixed share of the time that it works.
// Times are in nanoseconds.
// Locking: none; one thread uses it.
#pragma once

#include <cstdint>
#include <utility>

namespace shmpool::sweep {

class Budget {
 public:
  explicit Budget(uint64_t workers);

  // The worker had no batch to build for this long.
  void note_idle(uint64_t time) { idle_ += time; }
  // Adds what the time since the last call has earned. This reads a file.
  void earn();
  void spend(uint64_t time) { left_ -= static_cast<int64_t>(time); }
  // Time that a shortage of memory called for is not paid back.
  void forgive_debt();
  [[nodiscard]] bool exceeds(uint64_t time) const { return std::cmp_greater(left_, time); }

 private:
  double idle_weight_;
  uint64_t counted_until_;
  uint64_t idle_ = 0;
  int64_t left_ = 0;
};

// A clock that stands still while the calling thread waits for a CPU. This reads a file.
uint64_t own_time();

}  // namespace shmpool::sweep
