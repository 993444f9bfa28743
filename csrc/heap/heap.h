// A best-fit allocator of offsets, with coalescing, in expected logarithmic time. It knows no OS
// and never touches the bytes it hands out. Its records hold indices, not pointers, so that every
// process can work on them wherever they are mapped.
// Locking: the caller's.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace shmpool {

constexpr uint64_t round_up(uint64_t value, uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

struct Range {
  uint64_t offset;
  uint64_t size;
  [[nodiscard]] uint64_t end() const { return offset + size; }
  bool operator==(const Range&) const = default;
};

class Heap {
 public:
  using Index = uint32_t;  // 0 is none
  static constexpr uint64_t kAlignment = 64;
  // From this size on, a block has whole pages to itself.
  static constexpr uint64_t kLargeBlock = 64 << 10;

  struct Extent {
    Range range;
    Index before, after;  // neighbours by address
    Index left, right;    // if free: children in a treap ordered by size, then offset
    bool free;
  };
  struct State {
    Index first, root, spare, count;
  };

  // The array must have room for a gap on either side of every block.
  static constexpr uint64_t extents_for(uint64_t blocks) { return (2 * blocks) + 2; }
  Heap(State& state, Extent* extents, uint64_t page = kAlignment)
      : state_(state), extents_(extents), page_(page) {}

  // How much of the heap a block of `size` bytes takes.
  [[nodiscard]] uint64_t padded(uint64_t size) const { return round_up(size, alignment(size)); }

  // Starts afresh over [0, size) with `taken`, sorted by offset, allocated. Returns their indices.
  std::vector<Index> rebuild(uint64_t size, std::span<const Range> taken);
  // Where allocate() would put `size` bytes.
  [[nodiscard]] std::optional<uint64_t> find(uint64_t size) const;
  Index allocate(uint64_t size);
  void free(Index index);

  [[nodiscard]] Range range(Index index) const { return extents_[index].range; }
  [[nodiscard]] std::vector<Range> free_ranges() const;
  // Returns the number of allocated extents.
  uint64_t check_invariants(uint64_t size) const;

 private:
  [[nodiscard]] uint64_t alignment(uint64_t size) const {
    return size < kLargeBlock ? kAlignment : page_;
  }
  [[nodiscard]] Index smallest_of(uint64_t size) const;
  [[nodiscard]] Index best_fit(uint64_t size) const;
  [[nodiscard]] bool precedes(Index a, Index b) const;
  Index link_after(Index before, Range range);
  void absorb_next(Index index);
  void insert(Index index);
  void erase(Index index);
  void list_tree(Index node, std::vector<Index>& sorted) const;

  State& state_;
  Extent* extents_;
  uint64_t page_;
};

}  // namespace shmpool
