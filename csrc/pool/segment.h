// The pool's sparse file, and this process's mapping of its tables:
//
//   header | slab table | ledger chunks | heap extents | payload
//
// No page is touched before fallocate has reserved it. The tables are mapped as they grow, apart
// from the payload and between inaccessible pages, where a stray tensor write does not reach them.
// Locking: reserve_chunk() and expose() need the table lock, and reserve_slabs() the growth lock.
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
#include "pool/table.h"

namespace shmpool {

// The payload grows by slabs, each of which can be one huge page.
inline constexpr uint64_t kSlab = os::kHugePage;

enum class Purpose : uint8_t { kBatches, kSharing };

struct PoolOptions {
  Purpose purpose = Purpose::kBatches;
  std::optional<std::string> directory = std::nullopt;
  double idle_seconds = 30;
};

// The start of the file. It is fixed when the pool is created.
struct Layout {
  static constexpr uint64_t kMagic = 0x006c6f6f706d6873;  // "shmpool"
  static constexpr uint64_t kVersion = 5;                 // rises with any change to the tables

  uint64_t magic, version;
  uint64_t pool_id;
  uint64_t slabs_at, chunks_at, extents_at, payload_at;
  uint64_t payload_size;
  uint32_t max_chunks;
  Purpose purpose;
  uint8_t bound_by_file_size;  // rather than by the machine's memory

  static Layout plan(const Headroom& headroom, Purpose purpose);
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
  std::atomic<uint64_t> last_idle_check, rests_until;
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
  Segment(const Headroom& headroom, const PoolOptions& options);
  explicit Segment(os::File file);
  Segment(const Segment&) = delete;

  [[nodiscard]] const os::File& file() const { return file_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] Header& header() const { return *reinterpret_cast<Header*>(header_.at(0)); }
  [[nodiscard]] Ledger& ledger() { return ledger_; }
  // The slabs that were ever reserved, made accessible to this process.
  [[nodiscard]] std::span<Slab> slabs() const;
  // Those that are accessible already.
  [[nodiscard]] std::span<Slab> exposed_slabs() const { return slabs_.entries<Slab>(); }
  // A new, accessible mapping of whole slabs of the payload.
  [[nodiscard]] os::Mapping map(Range slabs) const;

  // Extends the slab table to `count` entries.
  void reserve_slabs(const Headroom& headroom, uint64_t count) const;
  // Reserves the tables for one more chunk of the ledger.
  void reserve_chunk(const Headroom& headroom);
  // Makes accessible here whatever other processes have added.
  void expose();

 private:
  void expose_chunks(uint32_t chunks);

  os::File file_;
  Layout layout_;
  os::Mapping header_{file_, 0, sizeof(Header), os::Placement::kGuarded};
  os::Mapping spare_{file_, 0, os::page_size(), os::Placement::kGuarded};  // see os::Mapping
  Table slabs_{file_, spare_, layout_.slabs_at};
  Table chunks_{file_, spare_, layout_.chunks_at};
  Table extents_{file_, spare_, layout_.extents_at};
  Ledger ledger_{header().ledger};
  uint32_t exposed_chunks_ = 0;
};

}  // namespace shmpool
