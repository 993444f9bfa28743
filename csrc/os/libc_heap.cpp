#include "os/libc_heap.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <functional>
#include <string_view>
#include <utility>

#include "os/os.h"
#include "os/pages.h"

namespace shmpool::os {
namespace {

bool environment_sets_thresholds() {
  static constexpr std::array<std::pair<const char*, const char*>, 4> kNames{{
      {"MALLOC_MMAP_MAX_", "glibc.malloc.mmap_max"},
      {"MALLOC_MMAP_THRESHOLD_", "glibc.malloc.mmap_threshold"},
      {"MALLOC_TOP_PAD_", "glibc.malloc.top_pad"},
      {"MALLOC_TRIM_THRESHOLD_", "glibc.malloc.trim_threshold"},
  }};
  const auto value = [](const char* name) {
    const char* text = std::getenv(name);
    return std::string_view(text != nullptr ? text : "");
  };
  return std::ranges::any_of(kNames, [&](const auto& names) {
    return !value(names.first).empty() ||
           value("GLIBC_TUNABLES").find(names.second) != std::string_view::npos;
  });
}

// The result of mallinfo2, or of mallinfo, whose narrower fields are all there is before
// glibc 2.33.
template <typename Field>
struct Mallinfo {
  Field arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost;
};

template <typename Field>
MallocUsage usage_from(void* function) {
  const auto info = reinterpret_cast<Mallinfo<Field> (*)()>(function)();
  return {.in_heap = info.uordblks,
          .free_in_heap = info.fordblks,
          .mapped = info.hblkhd,
          .mappings = info.hblks};
}

// A gap serves a request whatever the thresholds are, so the main heap's are filled first.
bool heap_grows_for_large_block() {
  constexpr uint64_t kSize = kLargestAutomaticThreshold * 3 / 4;
  const MallocUsage before = malloc_usage();
  std::array<void*, 16> blocks{};
  const void* const end = sbrk(0);
  for (void*& block : blocks) {
    block = std::malloc(kSize);
    if (block == nullptr || sbrk(0) != end || std::greater<>()(block, end)) break;
  }
  const MallocUsage after = malloc_usage();
  for (void* block : blocks) std::free(block);
  return after.mappings == before.mappings && after.in_heap >= before.in_heap + (kSize / 2);
}

}  // namespace

// Another allocator may export a function of the same name, so this asks glibc for its own.
MallocUsage malloc_usage() {
  static void* const wide = find_symbol("libc.so.6", "mallinfo2");
  static void* const narrow = find_symbol("libc.so.6", "mallinfo");
  if (wide != nullptr) return usage_from<size_t>(wide);
  return narrow != nullptr ? usage_from<unsigned>(narrow) : MallocUsage{};
}

// No call reads what mallopt has set. But freeing a mapped block raises the threshold for mapping,
// unless one of the thresholds has been set, so a second such block shows which is the case. The
// third is for when another thread's blocks have upset the counts.
bool malloc_is_untuned() {
  if (environment_sets_thresholds()) return false;
  for (int attempt = 0; attempt < 3; ++attempt) {
    if (heap_grows_for_large_block()) return true;
  }
  return false;
}

void set_malloc_thresholds(uint64_t mapped, uint64_t trimmed) {
  // Older releases refuse a threshold above the largest automatic one.
  if (mallopt(M_MMAP_THRESHOLD, static_cast<int>(mapped)) == 0) {
    mallopt(M_MMAP_THRESHOLD, kLargestAutomaticThreshold);
  }
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(trimmed));
}

void trim_malloc() { malloc_trim(0); }

// A block shrinks in place, and what is left of it keeps its gap apart from the next one.
void make_room_for_small_blocks() {
  constexpr size_t kGap = 60'000;
  static std::array<void*, 32> dividers{};
  if (dividers.front() != nullptr) return;  // a worker's worker has inherited them
  for (void*& divider : dividers) divider = std::malloc(kGap);
  for (void*& divider : dividers) {
    if (void* shrunk = std::realloc(divider, 1)) divider = shrunk;
  }
}

bool malloc_has_resident(uint64_t size) {
  auto* block = static_cast<std::byte*>(std::malloc(size));
  if (block == nullptr) return false;
  const uint64_t to_page = -std::bit_cast<uintptr_t>(block) % page_size();
  const uint64_t resident = resident_bytes(block + to_page, size - to_page);
  std::free(block);
  return 2 * resident >= size;
}

}  // namespace shmpool::os
