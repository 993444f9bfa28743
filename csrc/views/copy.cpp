#include "views/copy.h"

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shmpool {

#ifdef __x86_64__
namespace {

// Returns how many of the bytes it has copied.
__attribute__((target("avx2"))) size_t stream(std::byte* into, const std::byte* from, size_t size) {
  size_t done = 0;
  for (; size - done >= sizeof(__m256i); done += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(into + done),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + done)));
  }
  _mm_sfence();  // these stores are not ordered with the one that sends the block
  return done;
}

}  // namespace
#endif

void copy_bytes(std::byte* into, const std::byte* from, size_t size) {
  size_t done = 0;  // NOLINT(misc-const-correctness): it stays 0 on other processors
#ifdef __x86_64__
  constexpr size_t kLargerThanCaches = 4 << 20;
  if (size >= kLargerThanCaches && reinterpret_cast<uintptr_t>(into) % sizeof(__m256i) == 0 &&
      __builtin_cpu_supports("avx2")) {
    done = stream(into, from, size);
  }
#endif
  std::memcpy(into + done, from + done, size - done);
}

}  // namespace shmpool
