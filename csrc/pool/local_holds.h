// What one process knows of the blocks that it holds: how many Block objects stand for each hold,
// where they are mapped, and which of them act as private memory.
//
// A block with one holder is private already, so nothing is done until a fork comes. Then its
// pages become copy-on-write.
// Locking: every call needs holds_mutex().
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "pool/segment.h"
#include "pool/windows.h"

namespace shmpool {

// The innermost lock, which is also held across a fork.
std::mutex& holds_mutex();

class LocalHolds {
 public:
  explicit LocalHolds(const Segment& segment) : segment_(segment) {}

  void add(BlockId id);
  // The address of a held block, which stays the same until its hold ends. See Windows::open().
  std::byte* map(BlockId id, Range range, bool tight);
  Windows& windows() { return windows_; }
  // Returns whether the ledger's hold may go now.
  [[nodiscard]] bool remove(BlockId id, Range range) noexcept;
  [[nodiscard]] std::vector<BlockId> all() const;
  // Makes every present hold last as long as this process.
  void keep_all() noexcept;

  // For a block that has whole pages to itself.
  void make_private(BlockId id, Range range);
  // Returns false if the block is not private, or if a fork has parted it from the pool's pages.
  [[nodiscard]] bool make_shared(BlockId id);
  void before_fork();
  // Ends a child that would share private pages with its parent: a handler cannot fail the fork.
  void in_child();

  // A fork does not copy the page tables of a shared mapping, and loaders fork every epoch.
  // Without huge pages, mapping a large block in one call is far cheaper than a fault for each
  // page. This returns the part of `range` that is not mapped yet, for the caller to map.
  Range take_unmapped(Range range);

 private:
  struct Held {
    std::byte* address = nullptr;
    uint32_t count = 0;
  };
  struct PrivatePages {
    Range range;
    bool copy_on_write = false;
  };

  [[nodiscard]] bool remap(BlockId id, Range range, os::Sharing sharing) const;
  void unmap_if_worthwhile(std::byte* address, Range range) noexcept;

  const Segment& segment_;
  Windows windows_{segment_};
  std::vector<Held> held_;
  std::map<BlockId, PrivatePages> private_;
  std::vector<bool> mapped_;
};

}  // namespace shmpool
