#include "pool/backing.h"

#include <algorithm>

namespace shmpool {

uint64_t Backing::total(const Pieces& pieces) {
  uint64_t size = 0;
  for (const Range& piece : pieces) size += piece.size;
  return size;
}

uint64_t Backing::reserved() const {
  uint64_t size = 0;
  for (uint64_t slab = segment_.header().slabs; slab-- > 0;) size += segment_.slab(slab);
  return size;
}

bool Backing::covers(Range range) const { return missing(range).empty(); }

Backing::Pieces Backing::missing(Range range) const {
  Pieces pieces;
  for (uint64_t slab = range.offset / kSlab; slab * kSlab < range.end(); ++slab) {
    const uint64_t start = backed_end(slab);
    const uint64_t end = std::min(range.end(), (slab + 1) * kSlab);
    if (start < end) pieces.push_back({.offset = start, .size = end - start});
  }
  return pieces;
}

Backing::Pieces Backing::lowest_unbacked(uint64_t size) const {
  Pieces pieces;
  for (uint64_t slab = 0; size > 0; ++slab) {
    if (slab * kSlab == segment_.layout().payload_size) segment_.layout().throw_too_small();
    const uint64_t taken = std::min(size, kSlab - segment_.slab(slab));
    if (taken > 0) pieces.push_back({.offset = backed_end(slab), .size = taken});
    size -= taken;
  }
  return pieces;
}

Backing::Pieces Backing::highest_idle(std::span<const Range> free, uint64_t size) const {
  Pieces pieces;
  for (auto position = free.size(); position-- > 0;) {
    const Range gap = free[position];
    uint64_t slab = std::min(round_up(gap.end(), kSlab) / kSlab, segment_.header().slabs.load());
    while (size > 0 && slab-- > gap.offset / kSlab) {
      const uint64_t start = std::max(gap.offset, slab * kSlab);
      const uint64_t end = backed_end(slab);
      if (end <= start || end > gap.end()) continue;
      const uint64_t taken = std::min(size, end - start);
      pieces.push_back({.offset = end - taken, .size = taken});
      size -= taken;
    }
  }
  return pieces;
}

void Backing::add(const Pieces& pieces) const {
  if (pieces.empty()) return;
  const uint64_t whole = total(pieces);
  headroom_.require(whole, whole);
  std::atomic<uint64_t>& slabs = segment_.header().slabs;
  slabs = std::max(slabs.load(), (pieces.back().offset / kSlab) + 1);
  try {
    for (const Range& piece : pieces) {
      headroom_.reserve(segment_.file(), segment_.layout().payload_at + piece.offset, piece.size,
                        whole);
    }
  } catch (...) {
    for (const Range& piece : pieces) punch(piece);
    throw;
  }
  for (const Range& piece : pieces) publish(piece);
}

void Backing::withdraw(const Pieces& pieces) const {
  for (const Range& piece : pieces) segment_.slab(piece.offset / kSlab) = piece.offset % kSlab;
}

void Backing::discard(const Pieces& pieces) const {
  for (const Range& piece : pieces) {
    if (!punch(piece)) publish(piece);
  }
}

void Backing::recover() const {
  const Range all{.offset = 0, .size = segment_.header().slabs * kSlab};
  for (const Range& piece : missing(all)) punch(piece);
}

void Backing::publish(Range piece) const {
  segment_.slab(piece.offset / kSlab) = (piece.offset % kSlab) + piece.size;
}

// To the end of the slab, or a page that the piece only began would stay.
bool Backing::punch(Range piece) const {
  return segment_.file().punch(segment_.layout().payload_at + piece.offset,
                               kSlab - (piece.offset % kSlab));
}

}  // namespace shmpool
