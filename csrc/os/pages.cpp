#include "os/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <system_error>

namespace shmpool::os {

Pages::Pages(uint64_t size, uint64_t alignment)
    : mapped_size_(size + alignment),
      mapped_(mmap(nullptr, mapped_size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                   -1, 0)),
      start_(static_cast<std::byte*>(mapped_)) {
  if (mapped_ == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(),
                            "shmpool could not reserve addresses for a worker's arena");
  }
  start_ += -std::bit_cast<uintptr_t>(mapped_) % alignment;
  prefer_huge(0, size, true);
}

Pages::~Pages() { munmap(mapped_, mapped_size_); }

bool Pages::expose(uint64_t offset, uint64_t size) const {
  return mprotect(at(offset), size, PROT_READ | PROT_WRITE) == 0;
}

bool Pages::discard(uint64_t offset, uint64_t size) const {
  return madvise(at(offset), size, MADV_DONTNEED) == 0;
}

void Pages::prefer_huge(uint64_t offset, uint64_t size, bool huge) const {
  madvise(at(offset), size, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

uint64_t Pages::resident(uint64_t offset, uint64_t size) const {
  const uint64_t page = getpagesize();
  uint64_t pages = 0;
  for (uint64_t done = 0; done < size;) {
    std::array<unsigned char, 1024> flags{};
    const uint64_t step = std::min(size - done, flags.size() * page);
    mincore(at(offset + done), step, flags.data());  // a failure leaves the flags clear
    pages += std::ranges::count_if(flags, [](unsigned flag) { return (flag & 1U) != 0; });
    done += step;
  }
  return pages * page;
}

}  // namespace shmpool::os
