#include "os/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <sstream>
#include <system_error>

#include "os/os.h"

namespace shmpool::os {

bool huge_pages_are_wanted() {
  if (const char* setting = std::getenv("NUMPY_MADVISE_HUGEPAGE")) {
    int number = 0;
    if (std::istringstream(setting) >> number && number == 0) return false;
  }
  try {
    const auto modes = read_text("/sys/kernel/mm/transparent_hugepage/enabled");
    return !modes || modes->find("[never]") == std::string::npos;
  } catch (const std::system_error&) {  // no descriptor is left, and small pages always do
    return false;
  }
}

uint64_t resident_bytes(std::byte* start, uint64_t size) {
  const uint64_t page = getpagesize();
  uint64_t pages = 0;
  for (uint64_t done = 0; done < size;) {
    std::array<unsigned char, 1024> flags{};
    const uint64_t step = std::min(size - done, flags.size() * page);
    mincore(start + done, step, flags.data());  // a failure leaves the flags clear
    pages += std::ranges::count_if(flags, [](unsigned flag) { return (flag & 1U) != 0; });
    done += step;
  }
  return pages * page;
}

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
  prefer_huge(0, size);
}

Pages::~Pages() { munmap(mapped_, mapped_size_); }

bool Pages::expose(uint64_t offset, uint64_t size) const {
  return mprotect(at(offset), size, PROT_READ | PROT_WRITE) == 0;
}

bool Pages::discard(uint64_t offset, uint64_t size) const {
  return madvise(at(offset), size, MADV_DONTNEED) == 0;
}

// Only a new mapping ends the commitment. Taking away the right to write does not.
bool Pages::withdraw(uint64_t offset, uint64_t size) const {
  constexpr int kInPlace = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  if (mmap(at(offset), size, PROT_READ, kInPlace, -1, 0) == MAP_FAILED) return false;
  prefer_huge(offset, size);
  return true;
}

void Pages::avoid_huge(uint64_t offset, uint64_t size) const {
  madvise(at(offset), size, MADV_NOHUGEPAGE);
}

// Only advice: a kernel may have no huge pages.
void Pages::prefer_huge(uint64_t offset, uint64_t size) const {
  if (huge_) madvise(at(offset), size, MADV_HUGEPAGE);
}

}  // namespace shmpool::os
