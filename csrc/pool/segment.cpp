#include "pool/segment.h"

#include <algorithm>
#include <new>

#include "os/errors.h"

namespace shmpool {
namespace {

constexpr uint64_t chunk_bytes(uint64_t chunks) { return chunks * sizeof(Ledger::Chunk); }

constexpr uint64_t extent_bytes(uint64_t chunks) {
  return Heap::extents_for(chunks * kChunkBlocks) * sizeof(Heap::Extent);
}

constexpr uint64_t header_bytes(uint64_t payload_size) {
  return sizeof(Header) + (payload_size / kSlab * sizeof(uint32_t));
}

Layout read_layout(const os::File& file) {
  Layout layout{};
  file.read_start(std::as_writable_bytes(std::span(&layout, 1)));
  return layout;
}

}  // namespace

Layout Layout::plan(const Headroom& headroom, uint64_t wanted) {
  // Twice the machine's memory leaves room for gaps. Under `ulimit -v` the model needs address
  // space too, so take a quarter of what is left, or up to half if the user asked for that much.
  const uint64_t ample = std::max(2 * headroom.host().limit, uint64_t{16} << 30);
  const uint64_t left = os::address_space_left();
  const uint64_t mappable = std::clamp(wanted + (wanted / 4), left / 4, left / 2);
  const uint64_t total = std::min({ample, mappable, os::file_size_limit()}) / kSlab * kSlab;

  Layout layout{};
  layout.pool_id = os::random_id();
  layout.bound_by_file_size = os::file_size_limit() < std::min(ample, mappable);
  layout.max_chunks =
      std::clamp<uint64_t>(total / 16 / (chunk_bytes(1) + extent_bytes(1)), 1, kMaxChunks);
  layout.chunks_at = round_up(header_bytes(total), kSlab);
  layout.extents_at = round_up(layout.chunks_at + chunk_bytes(layout.max_chunks), kSlab);
  layout.payload_at = round_up(layout.extents_at + extent_bytes(layout.max_chunks), kSlab);
  if (total <= layout.payload_at) layout.throw_too_small();
  layout.payload_size = total - layout.payload_at;
  return layout;
}

void Layout::throw_too_small() const {
  throw Shortage(bound_by_file_size ? "file_size" : "address_space", payload_size);
}

Segment::Segment(const Headroom& headroom, const std::optional<std::string>& directory,
                 uint64_t wanted)
    : file_(directory ? os::File::unlinked_in(*directory) : os::File::in_memory("shmpool")),
      layout_(Layout::plan(headroom, wanted)),
      mapping_(file_, layout_.payload_at + layout_.payload_size) {
  const uint64_t size = header_bytes(layout_.payload_size);
  headroom.reserve(file_, 0, size, size);
  mapping_.expose(0, size);
  Header& header = *new (mapping_.at(0)) Header{};
  header.layout = layout_;
  header.table_lock.init();
  header.growth_lock.init();
  header.ledger.heap_size = layout_.payload_size;
  reserve_chunk(headroom);
  ledger().add_chunk();
  ledger().rebuild();
}

Segment::Segment(int fd)
    : file_(os::File::duplicate(fd)),
      layout_(read_layout(file_)),
      mapping_(file_, layout_.payload_at + layout_.payload_size) {
  mapping_.expose(0, header_bytes(layout_.payload_size));
}

Ledger Segment::ledger() const {
  return {header().ledger, at<Ledger::Chunk>(layout_.chunks_at),
          at<Heap::Extent>(layout_.extents_at)};
}

void Segment::reserve_chunk(const Headroom& headroom) {
  const uint32_t chunks = header().ledger.chunks;
  if (chunks == layout_.max_chunks) throw Shortage("blocks", uint64_t{chunks} * kChunkBlocks);
  headroom.reserve(file_, layout_.chunks_at + chunk_bytes(chunks), chunk_bytes(1), kSlab);
  const uint64_t extents_end = layout_.extents_at + extent_bytes(chunks + 1);
  headroom.reserve(file_, extents_end - extent_bytes(1), extent_bytes(1), kSlab);
  expose_chunks(chunks + 1);
}

void Segment::expose() {
  expose_chunks(header().ledger.chunks);
  if (const uint64_t slabs = header().slabs; slabs > exposed_slabs_) {
    mapping_.expose(layout_.payload_at, slabs * kSlab);
    exposed_slabs_ = slabs;
  }
}

Range Segment::take_cold(Range range) {
  // Only whole stretches: touching past the block could fill a page that is not reserved.
  constexpr uint64_t kStretch = 256 << 10;
  uint64_t first = round_up(range.offset, kStretch) / kStretch;
  const uint64_t last = range.end() / kStretch;
  if (last > warm_.size()) warm_.resize(last);
  while (first < last && warm_[first]) ++first;
  if (first >= last) return {};
  for (uint64_t stretch = first; stretch < last; ++stretch) warm_[stretch] = true;
  return {.offset = first * kStretch, .size = (last - first) * kStretch};
}

void Segment::warm_up(Range cold) const {
  if (cold.size > 0) mapping_.populate(layout_.payload_at + cold.offset, cold.size);
}

void Segment::expose_chunks(uint32_t chunks) {
  if (chunks <= exposed_chunks_) return;
  mapping_.expose(layout_.chunks_at, chunk_bytes(chunks));
  mapping_.expose(layout_.extents_at, extent_bytes(chunks));
  exposed_chunks_ = chunks;
}

}  // namespace shmpool
