#include "pool/segment.h"

#include <algorithm>
#include <new>
#include <tuple>

#include "os/errors.h"

namespace shmpool {
namespace {

constexpr uint64_t chunk_bytes(uint64_t chunks) { return chunks * sizeof(Ledger::Chunk); }

constexpr uint64_t extent_bytes(uint64_t chunks) {
  return Heap::extents_for(chunks * kChunkBlocks) * sizeof(Heap::Extent);
}

os::File new_file(Purpose purpose, const std::optional<std::string>& directory) {
  if (directory) return os::File::unlinked_in(*directory);
  return os::File::in_memory(purpose == Purpose::kBatches ? "shmpool" : "shmpool-sharing");
}

}  // namespace

Layout Layout::plan(const Headroom& headroom, Purpose purpose) {
  // Twice the machine's memory leaves room for gaps.
  const uint64_t ample = std::max(2 * headroom.host().limit, uint64_t{16} << 30);
  const uint64_t total = std::min(ample, os::file_size_limit()) / kSlab * kSlab;
  const uint64_t page = os::page_size();

  Layout layout{};
  layout.magic = kMagic;
  layout.version = kVersion;
  layout.pool_id = os::random_id();
  layout.purpose = purpose;
  layout.bound_by_file_size = os::file_size_limit() < ample ? 1 : 0;
  layout.max_chunks =
      std::clamp<uint64_t>(total / 12 / (chunk_bytes(1) + extent_bytes(1)), 1, kMaxChunks);
  layout.slabs_at = round_up(sizeof(Header), page);
  layout.chunks_at = round_up(layout.slabs_at + (total / kSlab * sizeof(Slab)), page);
  layout.extents_at = round_up(layout.chunks_at + chunk_bytes(layout.max_chunks), page);
  layout.payload_at = round_up(layout.extents_at + extent_bytes(layout.max_chunks), kSlab);
  if (total <= layout.payload_at) layout.throw_too_small();
  layout.payload_size = total - layout.payload_at;
  return layout;
}

Layout Layout::read(const os::File& file) {
  Layout layout{};
  if (!file.read_at(0, std::as_writable_bytes(std::span(&layout, 1))) || layout.magic != kMagic)
    throw ForeignFile("the file is not a pool");
  if (layout.version != kVersion) {
    throw ForeignFile("the pool has layout version " + std::to_string(layout.version) +
                      ", and this release of shmpool uses version " + std::to_string(kVersion) +
                      ". Run the same release of torch-shmpool in every process");
  }
  return layout;
}

void Layout::throw_too_small() const {
  if (bound_by_file_size != 0) throw Shortage("file_size", os::file_size_limit());
  throw Shortage("largest_pool", payload_size);
}

Segment::Segment(const Headroom& headroom, const PoolOptions& options)
    : file_(new_file(options.purpose, options.directory)),
      layout_(Layout::plan(headroom, options.purpose)) {
  headroom.reserve(file_, 0, sizeof(Header), sizeof(Header));
  header_.expose(sizeof(Header));
  Header& header = *new (header_.at(0)) Header{};
  header.layout = layout_;
  header.table_lock.init();
  header.growth_lock.init();
  header.ledger.pool_id = layout_.pool_id;
  header.ledger.heap_size = layout_.payload_size;
  header.ledger.page_size = os::page_size();
  reserve_chunk(headroom);
  ledger_.add_chunk();
  ledger_.rebuild();
}

Segment::Segment(os::File file) : file_(std::move(file)), layout_(Layout::read(file_)) {
  header_.expose(sizeof(Header));
}

os::Mapping Segment::map(Range slabs) const {
  os::Mapping mapping(file_, layout_.payload_at + slabs.offset, slabs.size,
                      os::Placement::kOnHugePage, &spare_);
  mapping.expose(slabs.size);
  return mapping;
}

std::span<Slab> Segment::slabs() const {
  slabs_.expose(header().slabs * sizeof(Slab));
  return exposed_slabs();
}

void Segment::reserve_slabs(const Headroom& headroom, uint64_t count) const {
  const uint64_t before = header().slabs;
  if (count <= before) return;
  const uint64_t size = (count - before) * sizeof(Slab);
  headroom.reserve(file_, layout_.slabs_at + (before * sizeof(Slab)), size, size);
  header().slabs = count;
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
  std::ignore = slabs();
}

void Segment::expose_chunks(uint32_t chunks) {
  if (chunks <= exposed_chunks_) return;
  chunks_.expose(chunk_bytes(chunks));
  extents_.expose(extent_bytes(chunks));
  ledger_.locate(chunks_.entries<Ledger::Chunk>().data(), extents_.entries<Heap::Extent>().data());
  exposed_chunks_ = chunks;
}

}  // namespace shmpool
