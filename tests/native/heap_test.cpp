// The heap against a model: a sorted map of the allocated ranges, searched from end to end.
#include "heap/heap.h"

#include <vector>

#include "support.h"

namespace {

constexpr uint64_t kSize = 4 * kMiB;

struct Model {
  std::map<uint64_t, uint64_t> taken;  // size by offset

  [[nodiscard]] std::vector<Range> gaps() const {
    std::vector<Range> found;
    uint64_t end = 0;
    for (const auto& [offset, size] : taken) {
      if (offset > end) found.push_back({.offset = end, .size = offset - end});
      end = offset + size;
    }
    if (end < kSize) found.push_back({.offset = end, .size = kSize - end});
    return found;
  }

  [[nodiscard]] std::optional<uint64_t> best_fit(uint64_t size) const {
    Range best{.offset = 0, .size = UINT64_MAX};
    for (const Range& gap : gaps()) {
      if (gap.size >= size && gap.size < best.size) best = gap;
    }
    return best.size <= kSize ? std::optional(best.offset) : std::nullopt;
  }
};

void follow_model(uint64_t seed) {
  constexpr uint64_t kMostBlocks = 300;
  std::mt19937_64 random(seed);
  // Exactly as many as promised, so that ASan sees one too many.
  std::vector<Heap::Extent> extents(Heap::extents_for(kMostBlocks));
  Heap::State state{};
  Heap heap(state, extents.data());
  Model model;
  std::vector<Heap::Index> live = heap.rebuild(kSize, {});
  for (int step = 0; step < 4000; ++step) {
    const uint64_t choice = random() % 100;
    if (choice == 0) {
      std::vector<Range> ranges;
      ranges.reserve(live.size());
      for (const auto& [offset, size] : model.taken)
        ranges.push_back({.offset = offset, .size = size});
      live = heap.rebuild(kSize, ranges);
    } else if (choice < 56 && live.size() < kMostBlocks) {
      const uint64_t size = random_size(random, 19);
      const auto expected = model.best_fit(size);
      CHECK(heap.find(size) == expected);
      const Heap::Index index = heap.allocate(size);
      CHECK((index != 0) == expected.has_value());
      if (!expected) continue;
      CHECK(heap.range(index).offset == *expected);
      model.taken[*expected] = round_up(size, 64);
      live.push_back(index);
    } else if (!live.empty()) {
      std::swap(live[random() % live.size()], live.back());
      model.taken.erase(heap.range(live.back()).offset);
      heap.free(live.back());
      live.pop_back();
    }
    CHECK(heap.check_invariants(kSize) == live.size());
    CHECK(heap.free_ranges() == model.gaps());
  }
}

}  // namespace

TEST(heap_places_and_merges_blocks_as_the_model_does) {
  for (uint64_t seed = 0; seed < 10; ++seed) follow_model(seed);
}

TEST(heap_invariants_notice_a_damaged_record) {
  std::vector<Heap::Extent> extents(Heap::extents_for(1));
  Heap::State state{};
  Heap heap(state, extents.data());
  heap.rebuild(kSize, {});
  extents[heap.allocate(64)].range.size += 64;
  CHECK(thrown<std::logic_error>([&] { heap.check_invariants(kSize); }).ends_with("tile the heap"));
}
