// The one copy of the trainer's regions that a loader's workers share: a sparse memfd with a place
// for each region, and a table of what has been written. The trainer makes it empty, and its
// workers inherit it.
// Locking: none. One worker claims a place, fills it and then publishes it. Nobody reads a place
// before that or writes it afterwards, so a writer that dies leaves only a place that stays unused.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "limits/headroom.h"
#include "os/os.h"
#include "os/remapping.h"
#include "sweep/regions.h"

namespace shmpool::sweep {

class SharedCopy {
 public:
  // Null if so many workers could not copy enough of this process's regions to matter.
  static std::shared_ptr<SharedCopy> for_workers(uint64_t workers);
  SharedCopy(std::vector<Region> regions, uint64_t workers);

  [[nodiscard]] const std::vector<Region>& regions() const { return regions_; }
  [[nodiscard]] uint64_t size() const { return offsets_.back(); }
  [[nodiscard]] uint64_t workers() const { return workers_; }
  [[nodiscard]] const os::File& file() const { return file_; }
  [[nodiscard]] uint64_t offset_of(size_t index) const { return offsets_[index]; }

  // Adds to what all the workers together have copied.
  void add_copied(uint64_t bytes) { totals().copied += bytes; }
  // Whether the region is yet to be written, and would take less than the workers' copies of
  // it, if each has `copied` as many bytes.
  [[nodiscard]] bool is_worth_writing(size_t index, uint64_t copied) const;
  // Writes this process's bytes of the region, unless another worker has begun to. Throws Shortage
  // if they do not fit.
  bool write(size_t index, const Headroom& headroom);
  [[nodiscard]] bool is_written(size_t index) const;
  // Notes that the region saves memory for a worker other than its writer.
  void confirm(size_t index);

 private:
  enum class State : uint8_t { kEmpty, kClaimed, kWritten, kConfirmed };
  struct Totals {
    std::atomic<uint64_t> copied, written, confirmed;
  };

  [[nodiscard]] Totals& totals() const;
  [[nodiscard]] std::atomic<State>& state_of(size_t index) const;

  std::vector<Region> regions_;
  std::vector<uint64_t> offsets_;  // of each place, and of the end of the last
  uint64_t workers_;
  os::File file_;
  os::OwnedMapping table_;  // the totals, and then each place's state
};

}  // namespace shmpool::sweep
