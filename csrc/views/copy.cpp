#include "views/copy.h"

#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace shmpool {

void copy_bytes(std::byte* into, const std::byte* from, size_t size) {
#ifdef __SSE2__
  constexpr size_t kLargerThanCaches = 4 << 20;
  constexpr size_t kUnit = sizeof(__m128i);
  if (size >= kLargerThanCaches && reinterpret_cast<uintptr_t>(into) % kUnit == 0) {
    for (; size >= kUnit; size -= kUnit, into += kUnit, from += kUnit) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(into),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    }
    _mm_sfence();  // these stores are not ordered with the one that sends the block
  }
#endif
  std::memcpy(into, from, size);
}

}  // namespace shmpool
