#include "pool/segment.h"

#include <algorithm>
#include <memory>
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

Layout Layout::plan(const Headroom& headroom, const PoolOptions& options, uint64_t wanted) {
  const Purpose purpose = options.purpose;
  // Twice the machine's memory leaves room for gaps. Under `ulimit -v` the model needs address
  // space too, so take a part of what is left: up to half, if the user asked for that much.
  const uint64_t ample = std::max(2 * headroom.host().limit, uint64_t{16} << 30);
  const uint64_t left = os::address_space_left();
  const uint64_t least = left / (purpose == Purpose::kBatches ? 4 : 8);
  const uint64_t mappable = std::clamp(wanted + (wanted / 4), least, left / 2);
  const uint64_t total = std::min({ample, mappable, os::file_size_limit()}) / kSlab * kSlab;
  const uint64_t page = os::page_size();

  Layout layout{};
  layout.magic = kMagic;
  layout.version = kVersion;
  layout.pool_id = os::random_id();
  layout.purpose = purpose;
  layout.bound_by_file_size = os::file_size_limit() < std::min(ample, mappable) ? 1 : 0;
  layout.max_chunks =
      std::clamp<uint64_t>(total / 12 / (chunk_bytes(1) + extent_bytes(1)), 1, kMaxChunks);
  layout.slabs_at = round_up(sizeof(Header), page);
  layout.chunks_at = round_up(layout.slabs_at + (total / kSlab * sizeof(Slab)), page);
  layout.extents_at = round_up(layout.chunks_at + chunk_bytes(layout.max_chunks), page);
  layout.payload_at = round_up(layout.extents_at + extent_bytes(layout.max_chunks) + page, kSlab);
  if (total <= layout.payload_at) layout.throw_too_small();
  layout.payload_size = total - layout.payload_at;
  // Under `ulimit -v`, there may be no addresses left for a later window.
  layout.first_window =
      std::min(layout.payload_size, left == os::kUnlimited ? options.first_window : left);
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
  throw Shortage("address_space", payload_size);
}

Segment::Segment(const Headroom& headroom, const PoolOptions& options, uint64_t wanted)
    : file_(new_file(options.purpose, options.directory)),
      layout_(Layout::plan(headroom, options, wanted)),
      mapping_(file_, layout_.payload_at + layout_.first_window, kSlab) {
  headroom.reserve(file_, 0, sizeof(Header), sizeof(Header));
  mapping_.expose(0, sizeof(Header));
  Header& header = *new (mapping_.at(0)) Header{};
  header.layout = layout_;
  header.table_lock.init();
  header.growth_lock.init();
  header.ledger.pool_id = layout_.pool_id;
  header.ledger.heap_size = layout_.payload_size;
  header.ledger.page_size = os::page_size();
  reserve_chunk(headroom);
  ledger().add_chunk();
  ledger().rebuild();
}

Segment::Segment(os::File file)
    : file_(std::move(file)),
      layout_(Layout::read(file_)),
      mapping_(file_, layout_.payload_at + layout_.first_window, kSlab) {
  mapping_.expose(0, sizeof(Header));
}

Segment::~Segment() {
  for (const auto& later : later_windows_) delete later.load();
}

const os::Mapping& Segment::window(Range range) const {
  const os::Mapping* found = &mapping_;
  for (uint64_t size = layout_.first_window, next = 0; size < range.end(); size *= 4)
    found = later_windows_[next++];
  return *found;
}

// Threads may race here, and no lock is taken, since a fork may come at any time.
void Segment::expose_payload(uint64_t size) const {
  mapping_.expose(layout_.payload_at, std::min(size, layout_.first_window));
  for (uint64_t seen = layout_.first_window, next = 0; seen < size; seen *= 4) {
    const uint64_t wider = std::min(4 * seen, layout_.payload_size);
    auto& later = later_windows_.at(next++);
    if (const os::Mapping* none = later; none == nullptr) {
      auto made = std::make_unique<os::Mapping>(file_, layout_.payload_at + wider, kSlab);
      if (later.compare_exchange_strong(none, made.get())) std::ignore = made.release();
    }
    later.load()->expose(layout_.payload_at, std::min(size, wider));
  }
}

Ledger Segment::ledger() const {
  return {header().ledger, at<Ledger::Chunk>(layout_.chunks_at),
          at<Heap::Extent>(layout_.extents_at)};
}

std::span<Slab> Segment::slabs() const {
  const uint64_t count = header().slabs;
  if (uint64_t exposed = exposed_slabs_; count > exposed) {
    mapping_.expose(layout_.slabs_at, count * sizeof(Slab));
    expose_payload(count * kSlab);
    while (exposed < count && !exposed_slabs_.compare_exchange_weak(exposed, count)) {
    }
  }
  return {at<Slab>(layout_.slabs_at), count};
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
  mapping_.expose(layout_.chunks_at, chunk_bytes(chunks));
  mapping_.expose(layout_.extents_at, extent_bytes(chunks));
  exposed_chunks_ = chunks;
}

}  // namespace shmpool
