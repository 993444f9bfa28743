#include "os/libc_heap.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <functional>
#include <sstream>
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

// A block in glibc's heap may use the first word of the next one, so its size is an odd number of
// words. That is so neither for a block with a mapping of its own nor with other allocators.
bool is_in_glibc_heap(void* block) { return malloc_usable_size(block) / sizeof(size_t) % 2 == 1; }

// A gap serves a request whatever the thresholds are, so the main heap's are filled first.
bool heap_grows_for_large_block() {
  std::array<void*, 16> blocks{};
  const void* const end = sbrk(0);
  bool in_heap = false;
  for (void*& block : blocks) {
    block = std::malloc(kLargestAutomaticThreshold * 3 / 4);
    if (block == nullptr) break;
    in_heap = is_in_glibc_heap(block);
    if (!in_heap || sbrk(0) != end || std::greater<>()(block, end)) break;
  }
  for (void* block : blocks) std::free(block);
  return in_heap;
}

std::chrono::nanoseconds time_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

// No call reads what mallopt has set. But freeing a mapped block raises the threshold for mapping,
// unless one of the thresholds has been set, so a second such block shows which is the case.
bool malloc_is_untuned() {
  if (environment_sets_thresholds()) return false;
  if (heap_grows_for_large_block()) return true;
  return heap_grows_for_large_block();
}

#ifdef __GLIBC__
void set_malloc_thresholds(uint64_t mapped, uint64_t trimmed) {
  // Older releases refuse a threshold above the largest automatic one.
  if (mallopt(M_MMAP_THRESHOLD, static_cast<int>(mapped)) == 0) {
    mallopt(M_MMAP_THRESHOLD, kLargestAutomaticThreshold);
  }
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(trimmed));
}

void trim_malloc() { malloc_trim(0); }
#else
void set_malloc_thresholds(uint64_t /*mapped*/, uint64_t /*trimmed*/) {}
void trim_malloc() {}
#endif

bool malloc_has_resident(uint64_t size) {
  auto* block = static_cast<std::byte*>(std::malloc(size));
  if (block == nullptr) return false;
  const uint64_t to_page = -std::bit_cast<uintptr_t>(block) % page_size();
  const uint64_t resident = resident_bytes(block + to_page, size - to_page);
  std::free(block);
  return 2 * resident >= size;
}

uint64_t anonymous_bytes() try {
  uint64_t mapped = 0;
  uint64_t resident = 0;
  uint64_t shared = 0;
  std::istringstream(read_text("/proc/self/statm").value_or("")) >> mapped >> resident >> shared;
  return (resident - std::min(resident, shared)) * page_size();
} catch (const std::exception&) {  // no descriptor or no memory is left
  return 0;
}

std::chrono::nanoseconds process_cpu_time() { return time_on(CLOCK_PROCESS_CPUTIME_ID); }
std::chrono::nanoseconds thread_cpu_time() { return time_on(CLOCK_THREAD_CPUTIME_ID); }

}  // namespace shmpool::os
