// Parts of the pool that act as private memory, which numpy arrays must. A block with one holder
// is private already, so nothing is done until a fork comes: then its pages become copy-on-write.
// Locking: every call needs the fork gate.
#pragma once

#include <cstddef>
#include <map>
#include <span>

#include "pool/segment.h"

namespace shmpool {

class PrivatePages {
 public:
  explicit PrivatePages(const Segment& segment) : segment_(segment) {}

  // Covers the whole pages among the bytes, and there must be one.
  void add(std::span<std::byte> bytes);
  // Returns whether this process sees the pool's own pages there again.
  [[nodiscard]] bool remove(std::span<std::byte> bytes);

  void before_fork();
  // Ends a child that would share such a page with its parent: a fork handler cannot fail the fork.
  void in_child() const;

 private:
  struct Pages {
    Range range;
    bool copy_on_write = false;
  };

  [[nodiscard]] bool remap(Range range, os::Sharing sharing) const;

  const Segment& segment_;
  std::map<const std::byte*, Pages> by_block_;
};

}  // namespace shmpool
