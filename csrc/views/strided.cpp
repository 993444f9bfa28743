#include "views/strided.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <ranges>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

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

#ifdef __x86_64__
// The same as memcpy, but past the cache, which saves reading the old bytes first.
__attribute__((target("avx2"))) void stream(std::byte* into, const std::byte* from, size_t size) {
  size_t done = 0;
  for (; size - done >= sizeof(__m256i); done += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(into + done),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + done)));
  }
  _mm_sfence();  // these stores are not ordered with the one that sends the block
  std::memcpy(into + done, from + done, size - done);
}
#endif

// With a size that is known when compiling, memcpy becomes one load and one store.
template <size_t kRun>
void copy_row(const std::byte* from, Strided::Axis row, uint64_t run, std::byte* into,
              int64_t step) {
  for (int64_t index = 0; index < row.size; ++index, from += row.stride, into += step)
    std::memcpy(into, from, kRun != 0 ? kRun : run);
}

// Copies runs of `run` bytes between two views whose `axes` and `new_axes` have the same sizes.
void copy_runs(Axes axes, const std::byte* from, uint64_t run, Axes new_axes, std::byte* into) {
  if (axes.empty()) {
#ifdef __x86_64__
    constexpr size_t kLargerThanCaches = 4 << 20;
    if (run >= kLargerThanCaches && reinterpret_cast<uintptr_t>(into) % sizeof(__m256i) == 0 &&
        __builtin_cpu_supports("avx2")) {
      stream(into, from, run);
      return;
    }
#endif
    std::memcpy(into, from, run);
  } else if (axes.size() == 1) {
    auto* copy = copy_row<0>;
    if (run == 1) copy = copy_row<1>;
    if (run == 2) copy = copy_row<2>;
    if (run == 4) copy = copy_row<4>;
    if (run == 8) copy = copy_row<8>;
    copy(from, axes[0], run, into, new_axes[0].stride);
  } else {
    for (int64_t index = 0; index < axes[0].size; ++index) {
      copy_runs(axes.subspan(1), from + (index * axes[0].stride), run, new_axes.subspan(1),
                into + (index * new_axes[0].stride));
    }
  }
}

// True of a view in memory order whose every axis steps over all that the later ones cover.
bool is_nested_in_order(const Strided& view) {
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

// What those operations do depends on the order of the strides, and on which axes follow each other
// with no gap. A view as a wider dtype also needs the strides and the offset to be its multiples.
Strided Strided::with_shortest_gaps() const {
  constexpr int64_t kWidestItem = 16;
  const std::vector<Axis> ordered = in_memory_order().axes;
  const auto item = static_cast<int64_t>(item_size);
  const bool has_rows = !ordered.empty() && ordered.back().stride == item;
  const int64_t unit =
      item *
      (has_rows ? std::gcd(ordered.back().size, std::max<int64_t>(1, kWidestItem / item)) : 1);
  // The new stride for an axis that lies just outside others, which reach so far before and after.
  const auto outside = [&](int64_t stride, int64_t before, int64_t after) {
    if (stride == before) return after;
    return after + unit - ((((after - stride) % unit) + unit) % unit);
  };
  Strided shrunk{.offset = offset % unit, .item_size = item_size, .axes = axes};
  for (Axis& axis : shrunk.axes) {
    if (axis.stride == 0) continue;
    int64_t before = item;
    int64_t after = item;
    for (auto inner = ordered.rbegin(); inner != ordered.rend() && inner->stride < axis.stride;
         ++inner) {
      after = outside(inner->stride, before, after) * inner->size;
      before = inner->stride * inner->size;
    }
    axis.stride = outside(axis.stride, before, after);
  }
  return shrunk;
}

void Strided::gather(const std::byte* base, std::byte* into) const {
  if (nbytes() == 0) return;
  Axes outer = axes;
  const uint64_t run = take_run(outer, item_size);
  std::vector<Axis> dense(outer.begin(), outer.end());
  for (auto step = static_cast<int64_t>(run); Axis& axis : dense | std::views::reverse)
    axis.stride = std::exchange(step, step * axis.size);
  copy_runs(outer, base + offset, run, dense, into);
}

void Strided::copy_to(const Strided& placed, const std::byte* base, std::byte* into) const {
  if (nbytes() == 0) return;
  std::memset(into, 0, placed.span().end());
  Axes outer = axes;
  const uint64_t run = take_run(outer, item_size);
  copy_runs(outer, base + offset, run, Axes(placed.axes).first(outer.size()), into + placed.offset);
}

bool overlap(std::span<const Strided> views, Range span) {
  if (!std::ranges::all_of(views, is_nested_in_order)) return true;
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
