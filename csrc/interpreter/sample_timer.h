// Times the samples that a worker reads in one epoch. Times are in nanoseconds.
// Locking: the GIL.
#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>
#include <utility>

#include "os/os.h"

namespace shmpool {

class SampleTimer {
 public:
  // Ends the batch's sample before `position`, if there is one, and begins the next.
  void step(int64_t position) {
    const uint64_t now = os::now();
    const uint64_t took = now - std::exchange(last_step_, now);
    if (position == 0) {
      slowest_ = in_batch_ = 0;  // a batch that failed has had no end
      return;
    }
    ++in_batch_;
    add(took, position - 1);
  }

  // A batch whose samples were not seen one by one counts as one sample, at position -1.
  // Returns the time and the position of its slowest sample. Then, for the epoch so far: how much
  // longer than the others the first sample took, and the time in outliers.
  std::tuple<uint64_t, int64_t, uint64_t, uint64_t> end_batch(uint64_t took) {
    if (std::exchange(in_batch_, 0) == 0) add(took, -1);
    return {std::min(took, std::exchange(slowest_, 0)), std::exchange(slowest_position_, -1),
            first_ - std::min(first_, usual()), outliers_};
  }

 private:
  // An outlier takes at least this long, and this many times the mean.
  static constexpr uint64_t kShortestOutlier = 20'000'000;
  static constexpr uint64_t kOutlierFactor = 8;

  [[nodiscard]] uint64_t usual() const { return samples_ > 1 ? later_ / (samples_ - 1) : first_; }

  void add(uint64_t took, int64_t position) {
    if (took > slowest_) {
      slowest_ = took;
      slowest_position_ = position;
    }
    if (samples_ > 0 && took >= kShortestOutlier && took > kOutlierFactor * usual())
      outliers_ += took;
    (samples_++ == 0 ? first_ : later_) += took;
  }

  uint64_t last_step_ = 0;
  uint64_t samples_ = 0;
  uint64_t first_ = 0;
  uint64_t later_ = 0;  // all samples but the first
  uint64_t outliers_ = 0;
  uint64_t in_batch_ = 0;
  uint64_t slowest_ = 0;
  int64_t slowest_position_ = -1;
};

}  // namespace shmpool
