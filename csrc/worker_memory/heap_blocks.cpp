#include "worker_memory/heap_blocks.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "os/os.h"

namespace shmpool::worker_memory {

void* HeapBlocks::allocate(uint64_t size, Contents contents) noexcept {
  const uint64_t page = os::page_size();
  for (Entry& entry : entries_) {
    const void* none = nullptr;
    if (!entry.data.compare_exchange_strong(none, &entry)) continue;
    void* allocation =
        contents == Contents::kZeros ? std::calloc(1, size + page) : std::malloc(size + page);
    void* data = std::bit_cast<void*>(round_up(std::bit_cast<uintptr_t>(allocation), page));
    entry.allocation = allocation;
    entry.size = size;
    entry.data = data;
    return data;
  }
  return nullptr;
}

uint64_t HeapBlocks::size_of(const void* data) noexcept {
  const Entry* entry = find(data);
  return entry != nullptr ? entry->size : 0;
}

bool HeapBlocks::free(void* data) noexcept {
  Entry* entry = find(data);
  if (entry == nullptr) return false;
  void* allocation = entry->allocation;
  entry->data = nullptr;  // first, since malloc can give the address to another thread at once
  std::free(allocation);
  return true;
}

HeapBlocks::Entry* HeapBlocks::find(const void* data) {
  auto* const found =
      std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.data == data; });
  return found != entries_.end() ? found : nullptr;
}

}  // namespace shmpool::worker_memory
