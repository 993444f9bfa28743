#include "worker_memory/allocator.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

#include "os/os.h"
#include "worker_memory/collate_blocks.h"
#include "worker_memory/malloc_cache.h"

namespace shmpool::worker_memory {
namespace {

constexpr uint64_t kLargestArena = uint64_t{16} << 30;

struct Caches {
  explicit Caches(uint64_t capacity) : arena(capacity) {}

  Arena arena;
  MallocCache heap{arena};
};

// Never destroyed: tensors are still freed while the process exits.
std::atomic<Caches*> the_caches;
// Temporaries from malloc, each used from its first page boundary on. posix_memalign would leave
// scraps beside each, which glibc caches for good, and which split its free memory.
std::array<std::atomic<void*>, 16> heap_blocks;

void* first_page(void* block) {
  return std::bit_cast<void*>(round_up(std::bit_cast<uintptr_t>(block), os::page_size()));
}

void* take_from_heap(size_t size, Contents contents) {
  if (std::ranges::find(heap_blocks, nullptr, first_page) == heap_blocks.end()) return nullptr;
  size += os::page_size();
  void* block = contents == Contents::kZeros ? std::calloc(1, size) : std::malloc(size);
  for (auto& entry : heap_blocks) {
    if (void* none = nullptr; entry.compare_exchange_strong(none, block)) return first_page(block);
  }
  std::free(block);
  return nullptr;
}

Arena* arena_of(const void* data) {
  Caches* caches = the_caches;
  return caches != nullptr && caches->arena.contains(data) ? &caches->arena : nullptr;
}

// Loans and heap blocks do, so most of the libraries' own pointers need no search.
bool starts_a_page(const void* data) {
  return data != nullptr && (std::bit_cast<uintptr_t>(data) & (os::page_size() - 1)) == 0;
}

void guard_against_forks() {
  os::on_fork(
      [] {
        the_caches.load()->heap.before_fork();
        the_caches.load()->arena.before_fork();
      },
      [] {
        the_caches.load()->arena.after_fork_in_parent();
        the_caches.load()->heap.after_fork_in_parent();
      },
      [] {
        the_caches.load()->arena.after_fork_in_child();
        the_caches.load()->heap.after_fork_in_child();
      });
}

}  // namespace

bool start(const Headroom& headroom, std::optional<uint64_t> cache) {
  const uint64_t most = cache.value_or(kLargestArena);
  if (the_caches == nullptr) {
    // Under ulimit -v, the room that the arena looks for must fit.
    const uint64_t capacity = std::min(kLargestArena, os::address_space_left() / 8);
    if (std::min(most, capacity) < kChunk) return true;
    the_caches = new Caches(capacity / kChunk * kChunk);
    guard_against_forks();
  }
  the_caches.load()->arena.open(headroom, most);
  return the_caches.load()->heap.open(cache);
}

void end_batch() noexcept {
  if (Caches* caches = the_caches) {
    caches->arena.end_batch();
    caches->heap.end_batch();
  }
}

void give_back() noexcept {
  if (Caches* caches = the_caches) {
    caches->arena.give_back();
    caches->heap.give_back();
  }
}

void release_idle(bool memory_is_short) noexcept {
  if (Caches* caches = the_caches) {
    const auto now = Arena::Clock::now();
    caches->heap.release_idle(caches->arena.release_idle(memory_is_short, caches->heap.kept(), now),
                              now);
  }
}

void* allocate(size_t size, Contents contents) noexcept {
  if (size < kSmallest) return nullptr;
  // Only fresh pages are zero without taking memory, and only the arena gives those for certain.
  const bool must_be_fresh = contents == Contents::kZeros && size > kLargestToTouch;
  if (void* data = must_be_fresh ? nullptr : collate_blocks::lend_to_collate(size))
    return contents == Contents::kZeros ? std::memset(data, 0, size) : data;
  Caches* caches = the_caches;
  if (caches == nullptr) return nullptr;
  caches->heap.look();
  // What a decoder has just freed can hold the tensors that are made from its output. Otherwise
  // the two caches would each grow to the worker's peak.
  if (size >= kChunk && !must_be_fresh && caches->arena.must_grow_for(size) &&
      caches->heap.is_better_for(size)) {
    if (void* data = take_from_heap(size, contents)) return data;
  }
  return caches->arena.allocate(size, contents);
}

size_t size_of(const void* data) noexcept {
  if (Arena* arena = arena_of(data)) return arena->size_of(data);
  if (!starts_a_page(data)) return 0;
  const auto* entry = std::ranges::find(heap_blocks, data, first_page);
  if (entry != heap_blocks.end()) return malloc_usable_size(*entry) - os::page_size();
  const auto loan = collate_blocks::find(data);
  return loan ? loan->block.bytes().size() : 0;
}

bool release(void* data) noexcept {
  if (Arena* arena = arena_of(data)) {
    arena->free(data);
    return true;
  }
  if (!starts_a_page(data)) return false;
  auto* entry = std::ranges::find(heap_blocks, data, first_page);
  if (entry == heap_blocks.end()) return collate_blocks::take_back(data);
  std::free(entry->exchange(nullptr));  // in this order, since malloc may reuse the address at once
  return true;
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
