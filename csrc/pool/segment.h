// The pool's sparse file and this process's mapping of it:
//
//   header, slab table | ledger chunks | heap extents | payload
//
// No page is touched before fallocate has reserved it. The tables lie apart from the payload,
// behind inaccessible pages, where a stray tensor write does not reach them.
// Locking: expose(), reserve_chunk() and take_cold() need the table lock.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ledger/ledger.h"
#include "limits/headroom.h"
#include "os/os.h"

namespace shmpool {

// The payload is reserved and given back in slabs.
inline constexpr uint64_t kSlab = 2 << 20;

// Fixed when the pool is created.
struct Layout {
  uint64_t pool_id;
  uint64_t chunks_at, extents_at, payload_at;
  uint64_t payload_size;
  uint32_t max_chunks;
  bool bound_by_file_size;  // rather than by address space

  // The largest layout that the process's limits allow. `wanted` is the user's own figure.
  static Layout plan(const Headroom& headroom, uint64_t wanted);
  [[noreturn]] void throw_too_small() const;
};

struct Header {
  Layout layout;
  os::RobustMutex table_lock, growth_lock;
  std::atomic<bool> needs_rebuild;
  std::atomic<uint64_t> size, max_size;
  std::atomic<uint64_t> slabs;  // no slab from here on was ever reserved
  std::atomic<uint64_t> peak_used_bytes;
  uint64_t allocations;
  Ledger::State ledger;
};

class Segment {
 public:
  Segment(const Headroom& headroom, const std::optional<std::string>& directory, uint64_t wanted);
  explicit Segment(int fd);

  [[nodiscard]] const os::File& file() const { return file_; }
  [[nodiscard]] const os::Mapping& mapping() const { return mapping_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] Header& header() const { return *at<Header>(0); }
  [[nodiscard]] Ledger ledger() const;
  // How many bytes at the start of a slab are reserved.
  [[nodiscard]] std::atomic<uint32_t>& slab(uint64_t index) const {
    return at<std::atomic<uint32_t>>(sizeof(Header))[index];
  }

  // Reserves the tables for one more chunk of the ledger.
  void reserve_chunk(const Headroom& headroom);
  // Makes accessible here whatever other processes have added.
  void expose();

  // A fork does not copy the page tables of a shared mapping, and loaders fork every epoch.
  // Mapping a large block in one call is far cheaper than a fault for each page of it.
  // take_cold() returns the part of `range` that this process has not mapped yet.
  Range take_cold(Range range);
  void warm_up(Range cold) const;
  void forget_warmth() { warm_.clear(); }

 private:
  template <typename T>
  [[nodiscard]] T* at(uint64_t offset) const {
    return reinterpret_cast<T*>(mapping_.at(offset));
  }
  void expose_chunks(uint32_t chunks);

  os::File file_;
  Layout layout_;
  os::Mapping mapping_;
  uint32_t exposed_chunks_ = 0;
  uint64_t exposed_slabs_ = 0;
  std::vector<bool> warm_;
};

}  // namespace shmpool
