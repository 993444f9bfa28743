#include "views/strided.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "views/copy.h"

namespace shmpool {
namespace {

using Axes = std::span<const Strided::Axis>;

// Visits each row of the view: where it starts, how many runs of `run` bytes it has, and the
// distance between them.
template <typename Visit>
void for_each_row(Axes axes, int64_t at, Visit& visit) {
  if (axes.size() <= 1) {
    visit(at, axes.empty() ? Strided::Axis{.size = 1, .stride = 0} : axes[0]);
    return;
  }
  for (int64_t index = 0; index < axes[0].size; ++index)
    for_each_row(axes.subspan(1), at + (index * axes[0].stride), visit);
}

// Takes the last axes off for as long as they are dense, and returns the bytes that they cover.
uint64_t take_run(Axes& axes, uint64_t item_size) {
  auto run = static_cast<int64_t>(item_size);
  for (; !axes.empty() && (axes.back().stride == run || axes.back().size == 1);
       axes = axes.first(axes.size() - 1))
    run *= axes.back().size;
  return run;
}

// With a size that is known when compiling, memcpy becomes one load and one store.
template <size_t kRun>
std::byte* copy_row(const std::byte* from, Strided::Axis row, uint64_t run, std::byte* into) {
  const uint64_t size = kRun != 0 ? kRun : run;
  for (int64_t index = 0; index < row.size; ++index, from += row.stride, into += size)
    std::memcpy(into, from, size);
  return into;
}

// True of a view in memory order whose every axis steps over all that the later ones cover.
bool plainly_apart(const Strided& view) {
  auto covered = static_cast<int64_t>(view.item_size);
  for (auto axis = view.axes.size(); axis-- > 0;) {
    if (view.axes[axis].stride < covered) return false;
    covered += (view.axes[axis].size - 1) * view.axes[axis].stride;
  }
  return true;
}

}  // namespace

uint64_t Strided::nbytes() const {
  uint64_t total = item_size;
  for (const Axis& axis : axes) total *= axis.size;
  return total;
}

Range Strided::span() const {
  uint64_t size = item_size;
  for (const Axis& axis : axes) size += (axis.size - 1) * axis.stride;
  return {.offset = offset, .size = nbytes() == 0 ? 0 : size};
}

Strided Strided::in_memory_order() const {
  Strided ordered = *this;
  std::erase_if(ordered.axes,
                [](Axis axis) { return axis.size == 1 || (axis.stride == 0 && axis.size > 0); });
  std::ranges::sort(ordered.axes, std::greater(), &Axis::stride);
  return ordered;
}

Strided Strided::compacted() const {
  Strided dense{.offset = 0, .item_size = item_size, .axes = axes};
  for (Axis& axis : dense.axes) {
    if (axis.stride == 0) continue;
    const int64_t before = std::exchange(axis.stride, static_cast<int64_t>(item_size));
    for (const Axis& other : axes) {
      if (other.stride != 0 && other.stride < before) axis.stride *= other.size;
    }
  }
  return dense;
}

void Strided::gather(const std::byte* base, std::byte* into) const {
  if (nbytes() == 0) return;
  Axes outer = axes;
  const uint64_t run = take_run(outer, item_size);
  if (outer.empty()) {
    copy_bytes(into, base + offset, run);
    return;
  }
  auto* copy = copy_row<0>;
  if (run == 1) copy = copy_row<1>;
  if (run == 2) copy = copy_row<2>;
  if (run == 4) copy = copy_row<4>;
  if (run == 8) copy = copy_row<8>;
  auto visit = [&](int64_t at, Axis row) { into = copy(base + at, row, run, into); };
  for_each_row(outer, static_cast<int64_t>(offset), visit);
}

bool overlap(std::span<const Strided> views, Range span) {
  if (!std::ranges::all_of(views, plainly_apart)) return true;
  if (views.size() <= 1) return false;
  // The offset and the strides of a numpy array need not be multiples of its item size.
  uint64_t unit = 0;
  for (const Strided& view : views) {
    unit = std::gcd(std::gcd(unit, view.item_size), view.offset - span.offset);
    for (const Strided::Axis& axis : view.axes) unit = std::gcd(unit, axis.stride);
  }
  std::vector<uint64_t> seen((span.size / unit / 64) + 1);
  uint64_t twice = 0;
  for (const Strided& view : views) {
    Axes outer = view.axes;
    const uint64_t run = take_run(outer, view.item_size) / unit;
    auto visit = [&](int64_t at, Strided::Axis row) {
      uint64_t first = at / unit;
      for (const uint64_t step = row.stride / unit; row.size-- > 0; first += step) {
        for (uint64_t bit = first; bit < first + run; bit = (bit | 63) + 1) {
          const uint64_t count = std::min(first + run - bit, 64 - (bit % 64));
          const uint64_t mask = ~uint64_t{0} >> (64 - count) << (bit % 64);
          twice |= seen[bit / 64] & mask;
          seen[bit / 64] |= mask;
        }
      }
    };
    for_each_row(outer, static_cast<int64_t>(view.offset - span.offset), visit);
    if (twice != 0) return true;
  }
  return false;
}

}  // namespace shmpool
