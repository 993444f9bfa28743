#include "pool/local_holds.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "os/errors.h"

namespace shmpool {
namespace {

constexpr uint64_t kStretch = 256 << 10;

}  // namespace

// Never destroyed, because a Block can outlive static objects.
std::mutex& holds_mutex() {
  static auto* const mutex = new std::mutex;
  return *mutex;
}

void LocalHolds::add(BlockId id) {
  if (id >= held_.size()) held_.resize(round_up(id + 1, kChunkBlocks));
  ++held_[id].count;
}

std::byte* LocalHolds::map(BlockId id, Range range, bool tight) {
  std::byte*& address = held_[id].address;
  if (address == nullptr) address = windows_.pin(range);
  if (address == nullptr) {
    windows_.open(range, tight);
    mapped_.clear();  // The new window may have replaced others, and has no page tables yet.
    address = windows_.pin(range);
  }
  return address;
}

bool LocalHolds::remove(BlockId id, Range range) noexcept {
  Held& held = held_[id];
  if (held.count == 1 && held.address != nullptr) {
    const auto node = private_.extract(id);
    // Pages that this process no longer shares must not be reused while it lives.
    if (node && node.mapped().copy_on_write &&
        !remap(id, node.mapped().range, os::Sharing::kShared))
      return false;
    unmap_if_worthwhile(held.address, range);
    windows_.unpin(std::exchange(held.address, nullptr), range.size);
  }
  return --held.count == 0;
}

std::vector<BlockId> LocalHolds::all() const {
  std::vector<BlockId> ids;
  for (BlockId id = 0; id < held_.size(); ++id) {
    if (held_[id].count > 0) ids.push_back(id);
  }
  return ids;
}

void LocalHolds::keep_all() noexcept {
  for (Held& held : held_) held.count += held.count > 0 ? 1 : 0;
}

void LocalHolds::make_private(BlockId id, Range range) {
  invariant(range.size >= Heap::kLargeBlock, "a private block has whole pages");
  range.size = round_up(range.size, os::page_size());
  private_.try_emplace(id, PrivatePages{.range = range});
}

bool LocalHolds::make_shared(BlockId id) {
  const auto found = private_.find(id);
  if (found == private_.end() || found->second.copy_on_write) return false;
  private_.erase(found);
  return true;
}

void LocalHolds::before_fork() {
  for (auto& [id, pages] : private_) {
    pages.copy_on_write = pages.copy_on_write || remap(id, pages.range, os::Sharing::kCopyOnWrite);
  }
}

void LocalHolds::in_child() {
  // The child may be about to limit its address space, and it has no page tables to lose.
  windows_.close_idle();
  mapped_.clear();
  for (const auto& [id, pages] : private_) {
    if (pages.copy_on_write) continue;
    std::fputs(
        "shmpool could not give a forked process its own copy of a batch's private memory, and"
        " ends that process. Raise ulimit -v or vm.max_map_count, or keep array.copy() instead.\n",
        stderr);
    std::_Exit(1);
  }
}

bool LocalHolds::remap(BlockId id, Range range, os::Sharing sharing) const {
  const uint64_t offset = segment_.layout().payload_at + range.offset;
  return os::remap({held_[id].address, range.size}, segment_.file(), offset, sharing);
}

Range LocalHolds::take_unmapped(Range range) {
  if (segment_.header().huge_pages) return {};
  // Only whole stretches: touching past the block could fill a page that is not reserved.
  uint64_t first = round_up(range.offset, kStretch) / kStretch;
  const uint64_t last = range.end() / kStretch;
  if (last > mapped_.size()) mapped_.resize(last);
  while (first < last && mapped_[first]) ++first;
  if (first >= last) return {};
  for (uint64_t stretch = first; stretch < last; ++stretch) mapped_[stretch] = true;
  return {.offset = first * kStretch, .size = (last - first) * kStretch};
}

// RSS counts a page in every process that has it mapped, and schedulers kill on the sum. Mapping
// a block again costs next to nothing with huge pages. Without them it pays only in a crowd.
void LocalHolds::unmap_if_worthwhile(std::byte* address, Range range) noexcept {
  constexpr uint64_t kSmallPool = 32 << 20;
  constexpr Slot kFewProcesses = 6;
  const Header& header = segment_.header();
  if (range.size < kStretch || header.peak_used_bytes <= kSmallPool) return;
  if (!header.huge_pages && header.ledger.slots <= kFewProcesses) return;
  os::unpopulate({address, range.size});
  const uint64_t last = std::min(round_up(range.end(), kStretch) / kStretch, mapped_.size());
  for (uint64_t stretch = range.offset / kStretch; stretch < last; ++stretch)
    mapped_[stretch] = false;
}

}  // namespace shmpool
