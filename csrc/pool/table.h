// This process's view of one of a pool's tables, which grow at their ends. A table that outgrows
// its mapping is mapped again, twice as large. The earlier mappings stay and show the same pages,
// so a thread may go on using an address that it took before. Locking: none. Threads may race, and
// a fork may come at any time.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <span>

#include "os/os.h"

namespace shmpool {

class Table {
 public:
  Table(const os::File& file, const os::Mapping& spare, uint64_t offset)
      : file_(file), spare_(spare), offset_(offset) {}
  Table(const Table&) = delete;
  ~Table();

  // Makes the first `size` bytes accessible. They must have been reserved.
  void expose(uint64_t size) const;

  // The entries that are accessible.
  template <typename Entry>
  [[nodiscard]] std::span<Entry> entries() const {
    const uint64_t size = exposed_;
    if (size == 0) return {};
    return {reinterpret_cast<Entry*>(mappings_[level(size)].load()->at(0)), size / sizeof(Entry)};
  }

 private:
  static constexpr uint64_t kFirstSize = 1 << 20;

  // The first mapping that has room for `size` bytes.
  static size_t level(uint64_t size) { return std::bit_width((size - 1) / kFirstSize); }

  const os::File& file_;
  const os::Mapping& spare_;
  uint64_t offset_;
  mutable std::array<std::atomic<const os::Mapping*>, 20> mappings_{};
  mutable std::atomic<uint64_t> exposed_ = 0;
};

}  // namespace shmpool
