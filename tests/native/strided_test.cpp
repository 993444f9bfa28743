// Strided views against brute force: the address of every byte, worked out one by one.
#include "views/strided.h"

#include <algorithm>

#include "support.h"

namespace {

std::vector<int64_t> addresses_of(const Strided& view) {
  std::vector<int64_t> all{static_cast<int64_t>(view.offset)};
  std::vector axes = view.axes;
  axes.push_back({.size = static_cast<int64_t>(view.item_size), .stride = 1});
  for (const Strided::Axis& axis : axes) {
    for (const int64_t start : std::exchange(all, {})) {
      for (int64_t index = 0; index < axis.size; ++index)
        all.push_back(start + (index * axis.stride));
    }
  }
  return all;
}

// Dense, sliced, repeating, empty and interleaved axes in any order. A numpy array's offset and
// strides need not be multiples of its item size.
Strided random_view(std::mt19937_64& random) {
  constexpr std::array<uint64_t, 7> kItemSizes{1, 2, 3, 4, 4, 8, 16};
  Strided view{.offset = 0, .item_size = kItemSizes[random() % kItemSizes.size()], .axes = {}};
  const uint64_t unit = random() % 3 == 0 ? 1 : view.item_size;
  view.offset = unit * (random() % 12);
  uint64_t covered = view.item_size;
  for (uint64_t axes = random() % 4; axes > 0; --axes) {
    const uint64_t size = random() % 30 == 0 ? 0 : 1 + (random() % 4);
    const std::array<uint64_t, 6> strides{
        0,       unit * (random() % 9), covered,
        covered, covered + unit,        covered + (unit * (random() % 9))};
    const uint64_t stride = strides[random() % strides.size()];
    view.axes.insert(view.axes.begin(),
                     {.size = static_cast<int64_t>(size), .stride = static_cast<int64_t>(stride)});
    covered = std::max(covered, size * stride);
  }
  if (random() % 2 == 0) std::ranges::shuffle(view.axes, random);
  return view;
}

// Both buffers have their exact sizes, so that ASan sees one byte too many.
std::vector<std::byte> storage_for(const Strided& view, std::mt19937_64& random) {
  std::vector<std::byte> storage(view.span().end());
  for (std::byte& byte : storage) byte = static_cast<std::byte>(random());
  return storage;
}

std::vector<std::byte> gathered(const Strided& view, const std::vector<std::byte>& storage) {
  std::vector<std::byte> dense(view.nbytes());
  view.gather(storage.data(), dense.data());
  return dense;
}

std::vector<std::byte> picked(const Strided& view, const std::vector<std::byte>& storage) {
  std::vector<std::byte> dense;
  for (const int64_t address : addresses_of(view)) dense.push_back(storage.at(address));
  return dense;
}

}  // namespace

TEST(gather_copies_the_elements_in_order_from_within_the_span) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 2000; ++round) {
    Strided view = random_view(random);
    const auto addresses = addresses_of(view);
    CHECK(view.nbytes() == addresses.size());
    CHECK(view.span().end() == (addresses.empty() ? view.offset : std::ranges::max(addresses) + 1));
    const auto storage = storage_for(view, random);
    for (Strided::Axis& axis : view.axes) {
      if (addresses.empty() || random() % 4 != 0) continue;
      view.offset += (axis.size - 1) * axis.stride;
      axis.stride = -axis.stride;
    }
    CHECK(gathered(view, storage) == picked(view, storage));
  }
}

TEST(view_with_the_shortest_gaps_sees_the_same_elements_in_its_copy) {
  std::mt19937_64 random(2);
  int compared = 0;
  for (int round = 0; round < 2000; ++round) {
    const Strided view = random_view(random);
    const Strided ordered = view.in_memory_order();
    CHECK((ordered.nbytes() == 0) == (view.nbytes() == 0));
    if (overlap({&ordered, 1}, view.span())) continue;
    const auto storage = storage_for(view, random);
    const Strided shrunk = view.with_shortest_gaps();
    std::vector<std::byte> copy(shrunk.span().end());
    ordered.copy_to(shrunk.in_memory_order(), storage.data(), copy.data());
    CHECK(copy.size() <= (4 * ordered.nbytes()) + 16);
    CHECK(picked(shrunk, copy) == picked(view, storage));
    ++compared;
  }
  CHECK(compared > 1000);
}

// overlap() may also say yes to a single view whose axes interleave, which costs only a larger
// copy.
TEST(views_overlap_when_they_share_a_byte) {
  std::mt19937_64 random(3);
  std::array<int, 2> answers{};
  for (int round = 0; round < 4000; ++round) {
    std::vector<Strided> views;
    std::vector<int64_t> all;
    bool interleaved = false;
    for (const uint64_t count = 1 + (random() % 3); views.size() < count;) {
      const Strided view = random_view(random).in_memory_order();
      const auto addresses = addresses_of(view);
      if (addresses.empty()) continue;
      interleaved = interleaved || !std::ranges::is_sorted(addresses);
      all.insert(all.end(), addresses.begin(), addresses.end());
      views.push_back(view);
    }
    std::ranges::sort(all);
    const bool shared = std::ranges::adjacent_find(all) != all.end();
    const Range span{.offset = static_cast<uint64_t>(all.front()),
                     .size = static_cast<uint64_t>(all.back() + 1 - all.front())};
    CHECK(overlap(views, span) == (shared || interleaved));
    ++answers[shared ? 1 : 0];
  }
  CHECK(answers[0] > 1000 && answers[1] > 1000);
}
