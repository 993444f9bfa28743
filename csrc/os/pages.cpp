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

#include "os/errors.h"
#include "os/os.h"

namespace shmpool::os {
namespace {

constexpr int kPrivatePages = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
constexpr int kInPlace = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;

}  // namespace

bool huge_pages_are_wanted() {
  if (const char* setting = std::getenv("NUMPY_MADVISE_HUGEPAGE")) {
    int number = 0;
    if (std::istringstream(setting) >> number && number == 0) return false;
  }
  try {
    const std::string modes = read_text("/sys/kernel/mm/transparent_hugepage/enabled");
    return modes.find("[never]") == std::string::npos;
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

// The kernel fills a free range from one of its ends, so the middle is the last to be taken.
Pages::Pages(uint64_t capacity, uint64_t unit) {
  const uint64_t span = 2 * (capacity + unit);
  if (void* room = mmap(nullptr, span, PROT_NONE, kPrivatePages, -1, 0); room != MAP_FAILED) {
    munmap(room, span);
    start_ = static_cast<std::byte*>(room) + capacity;
    start_ += -std::bit_cast<uintptr_t>(start_) % unit;
  }
  if (start_ == nullptr || !grow_to(unit)) {
    throw std::system_error(ENOMEM, std::generic_category(),
                            "shmpool could not find addresses for a worker's arena");
  }
}

Pages::~Pages() { shrink_to(0); }

// The address is only a hint, so that nothing which is already there is replaced.
bool Pages::grow_to(uint64_t size) {
  const uint64_t end = size_;
  if (size <= end) return true;
  void* added = mmap(at(end), size - end, PROT_READ, kPrivatePages, -1, 0);
  if (added != at(end)) {
    if (added != MAP_FAILED) munmap(added, size - end);
    return false;
  }
  prefer_huge(end, size - end);
  size_ = size;
  return true;
}

// The size falls first, because another allocator can have the addresses once they are unmapped.
void Pages::shrink_to(uint64_t size) {
  if (size < size_) munmap(at(size), size_.exchange(size) - size);
}

bool Pages::expose(uint64_t offset, uint64_t size) const {
  return mprotect(at(offset), size, PROT_READ | PROT_WRITE) == 0;
}

bool Pages::discard(uint64_t offset, uint64_t size) const {
  const uint64_t end = std::min<uint64_t>(offset + size, size_);
  return offset >= end || madvise(at(offset), end - offset, MADV_DONTNEED) == 0;
}

// Only a new mapping ends the commitment. Taking away the right to write does not.
bool Pages::withdraw(uint64_t offset, uint64_t size) const {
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

// Before Linux 6.7 a sealed file refuses even a read-only MAP_SHARED. A private mapping that is
// never written shares its pages just the same.
PrivateMapping::PrivateMapping(int fd, uint64_t start, uint64_t size, bool writable, bool populate)
    : is_writable(writable), lead_(start % page_size()) {
  // Without MAP_NORESERVE, the kernel refuses a writable mapping that is larger than memory.
  const int flags =
      populate ? MAP_PRIVATE | MAP_NORESERVE | MAP_POPULATE : MAP_PRIVATE | MAP_NORESERVE;
  void* first = mmap(nullptr, lead_ + size, writable ? PROT_READ | PROT_WRITE : PROT_READ, flags,
                     fd, static_cast<off_t>(start - lead_));
  if (const int error = errno; first == MAP_FAILED) {
    fail_to(error, "map " + std::to_string(size) +
                       " bytes of a SharedList or a dataset (is ulimit -v or ulimit -d low?)");
  }
  pages_ = {static_cast<std::byte*>(first), lead_ + size};
  madvise(first, pages_.size(), MADV_DONTDUMP);
}

PrivateMapping::~PrivateMapping() { munmap(pages_.data(), pages_.size()); }

}  // namespace shmpool::os
