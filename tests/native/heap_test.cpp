// The heap against a model: a sorted map of the allocated ranges, searched from end to end.
#include "heap/heap.h"

#include <vector>

#include "support.h"

namespace {

constexpr uint64_t kHeapSize = 4 * kMiB;

struct HeapModel {
  uint64_t page;
  std::map<uint64_t, uint64_t> taken;  // the size that was asked for, by offset

  [[nodiscard]] std::vector<Range> gaps() const {
    std::vector<Range> found;
    uint64_t end = 0;
    for (const auto& [offset, size] : taken) {
      if (offset > end) found.push_back({.offset = end, .size = offset - end});
      end = offset + round_up(size, unit(size));
    }
    if (end < kHeapSize) found.push_back({.offset = end, .size = kHeapSize - end});
    return found;
  }

  [[nodiscard]] uint64_t unit(uint64_t size) const { return size >= 65536 ? page : 64; }

  // The smallest gap of the block's size. If the block does not fit there once it is aligned, the
  // smallest gap that holds it at any alignment.
  [[nodiscard]] std::optional<uint64_t> best_fit(uint64_t size) const {
    const uint64_t padded = round_up(size, unit(size));
    for (const uint64_t least : {padded, padded + unit(size) - 64}) {
      Range best{.offset = 0, .size = UINT64_MAX};
      for (const Range& gap : gaps()) {
        if (gap.size >= least && gap.size < best.size) best = gap;
      }
      const uint64_t start = round_up(best.offset, unit(size));
      if (best.size <= kHeapSize && start + padded <= best.end()) return start;
    }
    return {};
  }
};

void follow_heap_model(uint64_t seed, uint64_t page) {
  constexpr uint64_t kMostBlocks = 100;
  std::mt19937_64 random(seed);
  // Exactly as many as promised, so that ASan sees one too many.
  std::vector<Heap::Extent> extents(Heap::extents_for(kMostBlocks));
  Heap::State state{};
  Heap heap(state, extents.data(), page);
  HeapModel model{.page = page, .taken = {}};
  std::vector<Heap::Index> live = heap.rebuild(kHeapSize, {});
  for (int step = 0; step < 2000; ++step) {
    const uint64_t choice = random() % 100;
    if (choice == 0) {
      std::vector<Range> ranges;
      ranges.reserve(live.size());
      for (const auto& [offset, size] : model.taken)
        ranges.push_back({.offset = offset, .size = size});
      live = heap.rebuild(kHeapSize, ranges);
    } else if (choice < 56 && live.size() < kMostBlocks) {
      const uint64_t size = choice < 8 ? 65472 + (random() % 128) : random_size(random, 19);
      const auto expected = model.best_fit(size);
      CHECK(heap.find(size) == expected);
      const Heap::Index index = heap.allocate(size);
      CHECK((index != 0) == expected.has_value());
      if (!expected) continue;
      CHECK(heap.range(index).offset == *expected);
      model.taken[*expected] = size;
      live.push_back(index);
    } else if (!live.empty()) {
      std::swap(live[random() % live.size()], live.back());
      model.taken.erase(heap.range(live.back()).offset);
      heap.free(live.back());
      live.pop_back();
    }
    CHECK(heap.check_invariants(kHeapSize) == live.size());
    CHECK(heap.free_ranges() == model.gaps());
  }
}

}  // namespace

TEST(heap_places_and_merges_blocks_as_the_model_does) {
  for (uint64_t seed = 0; const uint64_t page : {64, 4096, 4096, 65536})
    follow_heap_model(seed++, page);
}

TEST(heap_invariants_notice_a_damaged_record) {
  std::vector<Heap::Extent> extents(Heap::extents_for(1));
  Heap::State state{};
  Heap heap(state, extents.data());
  heap.rebuild(kHeapSize, {});
  extents[heap.allocate(64)].range.size += 64;
  CHECK(thrown<std::logic_error>([&] {
          heap.check_invariants(kHeapSize);
        }).ends_with("tile the heap"));
}
