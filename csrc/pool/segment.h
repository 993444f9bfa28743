// The pool's sparse file and this process's mapping of it:
//
//   header | slab table | ledger chunks | heap extents | payload
//
// No page is touched before fallocate has reserved it. The tables lie apart from the payload,
// behind inaccessible pages, where a stray tensor write does not reach them.
// A process may attach hundreds of pools, each twice as large as the machine's memory. So it maps
// only a window on the start of the payload, and one four times as large whenever the pool outgrows
// the last. A range is always seen through the first window that covers it.
// Locking: reserve_chunk() needs the table lock, and reserve_slabs() the growth lock.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "ledger/ledger.h"
#include "limits/headroom.h"
#include "os/os.h"
#include "pool/member.h"

namespace shmpool {

// The payload grows by slabs, each of which can be one huge page.
inline constexpr uint64_t kSlab = os::kHugePage;

enum class Purpose : uint8_t { kBatches, kSharing };

struct PoolOptions {
  Purpose purpose = Purpose::kBatches;
  std::optional<std::string> directory = std::nullopt;
  double idle_seconds = 30;
  uint64_t first_window = uint64_t{64} << 30;  // a multiple of kSlab
};

// The start of the file. It is fixed when the pool is created.
struct Layout {
  static constexpr uint64_t kMagic = 0x006c6f6f706d6873;  // "shmpool"
  static constexpr uint64_t kVersion = 2;                 // rises with any change to the tables

  uint64_t magic, version;
  uint64_t pool_id;
  uint64_t slabs_at, chunks_at, extents_at, payload_at;
  uint64_t payload_size;
  uint64_t first_window;  // how much of the payload a process maps at first
  uint32_t max_chunks;
  Purpose purpose;
  uint8_t bound_by_file_size;  // rather than by address space

  // The largest layout that the process's limits allow. `wanted` is the user's own figure.
  static Layout plan(const Headroom& headroom, const PoolOptions& options, uint64_t wanted);
  // Throws ForeignFile unless the file is a pool that this release can use.
  static Layout read(const os::File& file);
  [[noreturn]] void throw_too_small() const;
};

struct Header {
  Layout layout;
  os::RobustMutex table_lock, growth_lock;
  std::atomic<bool> needs_rebuild;
  std::atomic<bool> has_foreign_owners;  // a message once belonged to another pool's channel
  std::atomic<bool> huge_pages;          // the kernel gave one when it was last asked
  std::atomic<uint64_t> size, max_size;
  std::atomic<uint64_t> slabs;  // no slab from here on was ever reserved
  std::atomic<uint64_t> reserved_bytes, peak_used_bytes;
  std::atomic<uint64_t> last_tended, rests_until;
  std::atomic<uint64_t> messages, pooled_bytes, pickled_bytes;  // of pipes, for the log
  uint64_t idle_time;  // nanoseconds after which unused memory above `size` goes back
  uint64_t allocations;
  Owner creator;
  Ledger::State ledger;
  std::array<Member, kMaxProcesses> members;
};

struct Slab {
  static constexpr uint64_t kUnit = 4096;  // divides every page size

  std::array<std::atomic<uint64_t>, kSlab / kUnit / 64> backed;  // a bit for each unit
  std::atomic<uint64_t> last_used;
};

class Segment {
 public:
  Segment(const Headroom& headroom, const PoolOptions& options, uint64_t wanted);
  explicit Segment(os::File file);
  Segment(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] const os::File& file() const { return file_; }
  // The mapping through which this process sees a range of the exposed payload.
  [[nodiscard]] const os::Mapping& window(Range range) const;
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] Header& header() const { return *at<Header>(0); }
  [[nodiscard]] Ledger ledger() const;
  // The slabs that were ever reserved, made accessible to this process along with their payload.
  [[nodiscard]] std::span<Slab> slabs() const;
  // Those that are accessible already.
  [[nodiscard]] std::span<Slab> exposed_slabs() const {
    return {at<Slab>(layout_.slabs_at), exposed_slabs_};
  }

  // Extends the slab table to `count` entries.
  void reserve_slabs(const Headroom& headroom, uint64_t count) const;
  // Reserves the tables for one more chunk of the ledger.
  void reserve_chunk(const Headroom& headroom);
  // Makes accessible here whatever other processes have added.
  void expose();

 private:
  template <typename T>
  [[nodiscard]] T* at(uint64_t offset) const {
    return reinterpret_cast<T*>(mapping_.at(offset));
  }
  void expose_chunks(uint32_t chunks);
  void expose_payload(uint64_t size) const;

  os::File file_;
  Layout layout_;
  os::Mapping mapping_;  // the tables, and the first window
  mutable std::array<std::atomic<const os::Mapping*>, 16> later_windows_{};
  uint32_t exposed_chunks_ = 0;
  mutable std::atomic<uint64_t> exposed_slabs_ = 0;
};

}  // namespace shmpool
