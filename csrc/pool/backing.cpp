#include "pool/backing.h"

#include <algorithm>
#include <ranges>
#include <system_error>
#include <tuple>
#include <utility>

#include "os/pages.h"

namespace shmpool {
namespace {

constexpr uint64_t kWordSpan = 64 * Slab::kUnit;
// Nanoseconds. It takes under a quarter of this, unless the kernel must compact memory first, or
// fetch it from a hypervisor.
constexpr uint64_t kSlowHugePage = 2'000'000;
constexpr uint64_t kAwaitsHugePage = 0;  // in place of the time of a slab's last use

// Visits the words of the slabs' bitmaps that `range` touches, each with the mask of its part.
template <typename Visit>
void for_each_word(std::span<Slab> slabs, Range range, Visit visit) {
  const uint64_t last = round_up(range.end(), Slab::kUnit) / Slab::kUnit;
  for (uint64_t unit = range.offset / Slab::kUnit; unit < last; unit = round_up(unit + 1, 64)) {
    const uint64_t count = std::min(last - unit, 64 - (unit % 64));
    const uint64_t offset = unit * Slab::kUnit;
    visit(slabs[offset / kSlab].backed[offset % kSlab / kWordSpan],
          ~uint64_t{0} >> (64 - count) << (unit % 64));
  }
}

}  // namespace

uint64_t Backing::total(const Pieces& pieces) {
  uint64_t size = 0;
  for (const Range& piece : pieces) size += piece.size;
  return size;
}

bool Backing::covers(Range range) const {
  const auto slabs = segment_.slabs();
  if (range.end() > slabs.size() * kSlab) return false;
  bool all = true;
  for_each_word(slabs, range, [&](auto& word, uint64_t mask) { all &= (word & mask) == mask; });
  return all;
}

// The pages that `range` touches, of which only those that are, or are not, backed.
Backing::Pieces Backing::runs(Range range, bool backed) const {
  const auto slabs = segment_.slabs();
  const uint64_t page = os::page_size();
  const uint64_t end = round_up(range.end(), page);
  Pieces pieces;
  for (uint64_t at = range.offset / page * page, step = 0; at < end; at += step) {
    const uint64_t word =
        at / kSlab < slabs.size() ? slabs[at / kSlab].backed[at % kSlab / kWordSpan].load() : 0;
    const bool uniform = word == 0 || ~word == 0;
    step = uniform ? std::min(end, round_up(at + 1, kWordSpan)) - at : page;
    if (((word >> (at / Slab::kUnit % 64) & 1) != 0) != backed) continue;
    if (pieces.empty() || pieces.back().end() != at || at % kSlab == 0)
      pieces.push_back({.offset = at, .size = 0});
    pieces.back().size += step;
  }
  return pieces;
}

Backing::Pieces Backing::lowest_unbacked(uint64_t size) const {
  Pieces pieces;
  for (uint64_t offset = 0; size > 0; offset += kSlab) {
    if (offset == segment_.layout().payload_size) segment_.layout().throw_too_small();
    for (Range piece : missing({.offset = offset, .size = kSlab})) {
      piece.size = std::min(piece.size, size);
      size -= piece.size;
      if (piece.size > 0) pieces.push_back(piece);
    }
  }
  return pieces;
}

Backing::Pieces Backing::highest_idle(std::span<const Range> free, uint64_t size,
                                      uint64_t since) const {
  const auto slabs = segment_.slabs();
  const uint64_t page = os::page_size();
  Pieces pieces;
  for (const Range& gap : std::views::reverse(free)) {
    const uint64_t start = round_up(gap.offset, page);
    const uint64_t end = std::min(gap.end() / page * page, slabs.size() * kSlab);
    if (start >= end || size == 0) continue;
    const Pieces found = runs({.offset = start, .size = end - start}, true);
    for (const Range& run : std::views::reverse(found)) {
      if (size == 0 || slabs[run.offset / kSlab].last_used > since) continue;
      const uint64_t taken = std::min(size, run.size);
      pieces.push_back({.offset = run.end() - taken, .size = taken});
      size -= taken;
    }
  }
  return pieces;
}

void Backing::note_use(Range range) const noexcept {
  const auto slabs = segment_.exposed_slabs();
  const uint64_t end = std::min(round_up(range.end(), kSlab) / kSlab, slabs.size());
  const uint64_t now = os::now();
  for (uint64_t slab = range.offset / kSlab; slab < end; ++slab)
    slabs[slab].last_used.store(now, std::memory_order_relaxed);
}

void Backing::add(const Pieces& pieces, bool may_stay_unused) const {
  if (pieces.empty()) return;
  const uint64_t whole = total(pieces);
  headroom_.require(whole, whole);
  segment_.reserve_slabs(headroom_, (pieces.back().offset / kSlab) + 1);
  const auto slabs = segment_.slabs();
  try {
    // After one refusal, the kernel is not made to search for a huge page again and again.
    bool try_huge = os::huge_pages_are_wanted();
    for (bool put_off = false; const Range& piece : pieces) {
      const uint64_t began = os::now();
      slabs[piece.offset / kSlab].last_used = put_off && try_huge ? kAwaitsHugePage : began;
      if (piece.size == kSlab && try_huge && !put_off) {
        segment_.header().huge_pages = try_huge = make_huge(piece, whole);
        put_off = may_stay_unused && os::now() - began > kSlowHugePage;
      }
      headroom_.reserve(segment_.file(), segment_.layout().payload_at + piece.offset, piece.size,
                        whole);
    }
  } catch (...) {
    for (const Range& piece : pieces) punch(piece);
    throw;
  }
  for (const Range& piece : pieces) mark(piece, true);
}

void Backing::make_huge_if_unused(Range range) const {
  const auto slabs = segment_.slabs();
  for (uint64_t offset = range.offset / kSlab * kSlab; offset < range.end(); offset += kSlab) {
    const Range slab{.offset = offset, .size = kSlab};
    auto& last_used = slabs[offset / kSlab].last_used;
    if (last_used == kAwaitsHugePage && last_used.exchange(os::now()) == kAwaitsHugePage &&
        covers(slab))
      std::ignore = collapse(slab);
  }
}

// Collapsing a slab that has one page fills the rest, which is cheaper than reserving it first.
bool Backing::make_huge(Range slab, uint64_t whole) const {
  const uint64_t start = segment_.layout().payload_at + slab.offset;
  const uint64_t page = os::page_size();
  // The margin that goes with `whole` covers the rest of the slab.
  headroom_.reserve(segment_.file(), start + kSlab - page, page, whole);
  return collapse(slab);
}

// The huge page belongs to the file, so it outlasts the mapping through which it is made.
bool Backing::collapse(Range slab) const try {
  return os::collapse({segment_.map(slab).at(0), slab.size});
} catch (const std::system_error&) {
  return false;
}

void Backing::withdraw(const Pieces& pieces) const {
  for (const Range& piece : pieces) mark(piece, false);
}

void Backing::discard(const Pieces& pieces) const {
  for (const Range& piece : pieces) {
    if (!punch(piece)) mark(piece, true);
  }
  // The kernel cannot split a huge page that is in use at that instant, and then keeps all of it
  // without a word. Punching whole holes again lets such a page go with its last part at the
  // latest.
  for (uint64_t done = UINT64_MAX; const Range& piece : pieces) {
    const uint64_t slab = piece.offset / kSlab * kSlab;
    if (std::exchange(done, slab) != slab && piece.size < kSlab)
      punch_holes({.offset = slab, .size = kSlab});
  }
}

void Backing::recover() const {
  const Range all{.offset = 0, .size = segment_.slabs().size() * kSlab};
  punch_holes(all);
  segment_.header().reserved_bytes = total(runs(all, true));
}

void Backing::mark(Range piece, bool backed) const {
  for_each_word(segment_.exposed_slabs(), piece,
                [&](auto& word, uint64_t mask) { word = backed ? word | mask : word & ~mask; });
  segment_.header().reserved_bytes += backed ? piece.size : -piece.size;
}

void Backing::punch_holes(Range range) const {
  for (const Range& piece : missing(range)) punch(piece);
}

bool Backing::punch(Range piece) const {
  return segment_.file().punch(segment_.layout().payload_at + piece.offset, piece.size);
}

}  // namespace shmpool
