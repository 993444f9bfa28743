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

// Marks in `seen` the blocks that the slot holds, and returns their bytes.
uint64_t held_bytes(const Ledger::Chunk& chunk, Slot slot, std::vector<bool>& seen) {
  uint64_t total = 0;
  for (uint32_t word = 0; word < kChunkWords; ++word) {
    for_each_bit(word, chunk.held[slot][word], [&](BlockId id) {
      total += chunk.records[id].range.size;
      seen[id] = true;
    });
  }
  return total;
}

// The ledger's own count includes blocks that were let go of and have not been freed yet.
uint64_t live_bytes(const Ledger::Chunk& chunk, const std::vector<bool>& held) {
  uint64_t total = 0;
  for (BlockId id = 0; id < kChunkBlocks; ++id) {
    if (held[id] || chunk.records[id].claims > 0) total += chunk.records[id].range.size;
  }
  return total;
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
  std::vector<Slot> slots;
  for (Slot slot = 0; slot < kMaxProcesses; ++slot) {
    const Member& member = header->members[slot];
    const uint64_t serial = header->ledger.serials[slot];
    if (serial == 0 || member.pid <= 0 || !file.byte_is_locked(slot)) continue;
    slots.push_back(slot);
    reading.members.push_back({.pid = member.pid,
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
    std::vector<bool> held(kChunkBlocks);
    for (size_t position = 0; position < slots.size(); ++position)
      reading.members[position].held_bytes += held_bytes(*chunk, slots[position], held);
    reading.used_bytes += live_bytes(*chunk, held);
  }
  return reading;
}

}  // namespace shmpool
