#include "worker_memory/spare.h"

#include <malloc.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>

#include "os/os.h"

namespace shmpool::spare {
namespace {

std::atomic<void*> wanted;
std::atomic<void*> kept;
std::atomic<size_t> kept_size;  // only a hint

void free_or_keep(void* buffer) {
  void* expected = buffer;
  if (buffer != nullptr && wanted == buffer && wanted.compare_exchange_strong(expected, nullptr)) {
    kept_size = malloc_usable_size(buffer);
    buffer = kept.exchange(buffer);
  }
  free(buffer);
}

int reuse_or_allocate(void** result, size_t alignment, size_t size) {
  void* buffer = size > kept_size / 2 && kept != nullptr ? kept.exchange(nullptr) : nullptr;
  if (buffer != nullptr) {
    // Unless it is close, to the exact size, so that ragged batches waste little.
    const size_t room = malloc_usable_size(buffer);
    if (void* resized = size <= room && room - size <= size / 16 ? buffer : realloc(buffer, size)) {
      if (reinterpret_cast<uintptr_t>(resized) % alignment == 0) {
        *result = resized;
        return 0;
      }
      buffer = resized;
    }
    free(buffer);
  }
  return posix_memalign(result, alignment, size);
}

}  // namespace

bool intercept(const std::string& library) {
  return os::redirect(library, "posix_memalign", reinterpret_cast<void*>(reuse_or_allocate)) &&
         os::redirect(library, "free", reinterpret_cast<void*>(free_or_keep));
}

void keep(void* buffer) { wanted = buffer; }

void drop() { free(kept.exchange(nullptr)); }

}  // namespace shmpool::spare
