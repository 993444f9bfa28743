// How much memory a worker's recent batches have needed. It tells memory that is being reused from
// memory that one unusual sample has used.
// Locking: the caller's.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace shmpool::worker_memory {

class Peaks {
 public:
  // No batch is unusual for needing this much more than others.
  static constexpr uint64_t kSlack = 32 << 20;

  void add(uint64_t bytes) {
    recent_[count_++ % recent_.size()] = bytes;
    auto sorted = recent_;
    const auto known = static_cast<std::ptrdiff_t>(std::min<uint64_t>(count_, sorted.size()));
    std::sort(sorted.begin(), sorted.begin() + known);
    usual_ = sorted[(known - 1) / 4];
  }
  [[nodiscard]] uint64_t count() const { return count_; }
  // What more than three quarters of the recent batches have needed.
  [[nodiscard]] uint64_t usual() const { return usual_; }
  [[nodiscard]] bool is_unusual(uint64_t bytes) const {
    return count_ > 0 && bytes > (2 * usual_) + kSlack;
  }

 private:
  std::array<uint64_t, 16> recent_{};
  uint64_t count_ = 0;
  uint64_t usual_ = 0;
};

}  // namespace shmpool::worker_memory
