// A clock that advances only at the kernel's tick, and is several times cheaper to read than now().
// Locking: none.
#pragma once

#include <cstdint>
#include <ctime>
#include <ratio>

namespace shmpool::os {

inline uint64_t coarse_now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return (time.tv_sec * std::nano::den) + time.tv_nsec;
}

// In nanoseconds, as coarse_now() is.
inline uint64_t coarse_tick() {
  timespec tick{};
  clock_getres(CLOCK_MONOTONIC_COARSE, &tick);
  return (tick.tv_sec * std::nano::den) + tick.tv_nsec;
}

}  // namespace shmpool::os
