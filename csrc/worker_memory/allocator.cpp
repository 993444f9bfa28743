#include "worker_memory/allocator.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

#include "os/os.h"

namespace shmpool::worker_memory {
namespace {

constexpr uint64_t kLargestArena = uint64_t{16} << 30;

// Never destroyed: tensors are still freed while the process exits.
std::atomic<Arena*> the_arena;
std::atomic<Lender*> the_lender;

Arena* arena_of(const void* data) {
  Arena* arena = the_arena;
  return arena != nullptr && arena->contains(data) ? arena : nullptr;
}

Lender* possible_lender_of(const void* data) {
  const bool aligned = (std::bit_cast<uintptr_t>(data) & (os::page_size() - 1)) == 0;
  return data != nullptr && aligned ? the_lender.load() : nullptr;
}

}  // namespace

void start(const Headroom& headroom, std::optional<uint64_t> cache) {
  const uint64_t most = cache.value_or(kLargestArena);
  if (the_arena == nullptr) {
    // Under ulimit -v, the addresses that the arena reserves are lost to everything else.
    const uint64_t capacity = std::min(kLargestArena, os::address_space_left() / 8);
    if (std::min(most, capacity) < kChunk) return;
    the_arena = new Arena(capacity / kChunk * kChunk);
    os::on_fork([] { the_arena.load()->before_fork(); },
                [] { the_arena.load()->after_fork_in_parent(); },
                [] { the_arena.load()->after_fork_in_child(); });
  }
  the_arena.load()->open(headroom, most);
}

void set_lender(Lender* lender) { the_lender = lender; }

void end_batch() noexcept {
  if (Arena* arena = the_arena) arena->end_batch();
}

void give_back() noexcept {
  if (Arena* arena = the_arena) arena->give_back();
}

void tend(bool memory_is_short) noexcept {
  if (Arena* arena = the_arena) arena->tend(memory_is_short, Arena::Clock::now());
}

void* allocate(size_t size, Contents contents) noexcept {
  if (size < kSmallest) return nullptr;
  if (Lender* lender = the_lender) {
    if (void* data = lender->lend(size)) {
      return contents == Contents::kZeros ? std::memset(data, 0, size) : data;
    }
  }
  Arena* arena = the_arena;
  return arena != nullptr ? arena->allocate(size, contents) : nullptr;
}

size_t size_of(const void* data) noexcept {
  if (Arena* arena = arena_of(data)) return arena->size_of(data);
  Lender* lender = possible_lender_of(data);
  return lender != nullptr ? lender->size_of(data) : 0;
}

bool release(void* data) noexcept {
  if (Arena* arena = arena_of(data)) {
    arena->free(data);
    return true;
  }
  Lender* lender = possible_lender_of(data);
  return lender != nullptr && lender->take_back(data);
}

void move_out(void* data, void* destination, size_t size) noexcept {
  if (Arena* arena = arena_of(data)) {
    arena->move_out(data, destination, size);
  } else {
    std::memcpy(destination, data, size);
    release(data);
  }
}

}  // namespace shmpool::worker_memory
