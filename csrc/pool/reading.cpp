#include "pool/reading.h"

#include <algorithm>
#include <memory>

#include "os/errors.h"

namespace shmpool {
namespace {

template <typename T>
void read_into(T& value, const os::File& file, uint64_t offset) {
  if (offset > INT64_MAX / 2 || !file.read_at(offset, std::as_writable_bytes(std::span(&value, 1))))
    throw ForeignFile("the pool's tables are damaged");
}

}  // namespace

PoolReading PoolReading::take(int pid, int fd) {
  const os::File file = os::File::of_process(pid, fd, false);
  const Layout layout = Layout::read(file);
  const auto header = std::make_unique<Header>();
  read_into(*header, file, 0);
  PoolReading reading{.for_batches = layout.purpose == Purpose::kBatches,
                      .max_size = header->max_size,
                      .reserved_bytes = header->reserved_bytes,
                      .used_bytes = 0,
                      .peak_used_bytes = header->peak_used_bytes,
                      .members = {}};
  for (Slot slot = 0; slot < kMaxProcesses; ++slot) {
    const Member& member = header->members[slot];
    const uint64_t serial = header->ledger.serials[slot];
    if (serial == 0 || member.pid <= 0 || !file.byte_is_locked(slot)) continue;
    reading.members.push_back({.slot = slot,
                               .pid = member.pid,
                               .worker_id = member.worker_id,
                               .is_creator = serial == header->creator.serial,
                               .activity = member.activity,
                               .since = member.since,
                               .batch = member.batch,
                               .held_bytes = 0});
  }
  const auto chunk = std::make_unique<Ledger::Chunk>();
  for (uint64_t number = 0; number < std::min(header->ledger.chunks, kMaxChunks); ++number) {
    read_into(*chunk, file, layout.chunks_at + (number * sizeof(Ledger::Chunk)));
    for (BlockId id = 0; id < kChunkBlocks; ++id) {
      // The ledger's own count includes blocks that were let go of and have not been freed yet.
      const Ledger::Record& record = chunk->records[id];
      bool is_live = record.claims > 0;
      for (MemberReading& member : reading.members) {
        if ((chunk->held[member.slot][id / 64] >> (id % 64) & 1U) == 0) continue;
        member.held_bytes += record.range.size;
        is_live = true;
      }
      if (is_live) reading.used_bytes += record.range.size;
    }
  }
  return reading;
}

}  // namespace shmpool
