#include "os/remapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "os/errors.h"

namespace shmpool::os {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;

// mremap unmaps its target first, and may then find that the kernel has no memory to go on with.
void restore_if_unmapped(std::byte* target, std::span<const std::byte> bytes) {
  if (msync(target, bytes.size(), MS_ASYNC) == 0 || errno != ENOMEM) return;
  if (mmap(target, bytes.size(), kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != target) {
    std::fputs("shmpool: the kernel ran out of memory while it moved a worker's pages.\n", stderr);
    std::abort();
  }
  std::memcpy(target, bytes.data(), bytes.size());
}

}  // namespace

OwnedMapping::OwnedMapping(uint64_t size, int flags, int fd, uint64_t offset) {
  void* const start = mmap(nullptr, size, kReadWrite, flags, fd, static_cast<off_t>(offset));
  if (start == MAP_FAILED) fail_to(errno, "map the workers' shared copy");
  bytes_ = {static_cast<std::byte*>(start), size};
}

OwnedMapping OwnedMapping::shared_with_forks(uint64_t size) {
  return {size, MAP_SHARED | MAP_ANONYMOUS, -1, 0};
}

OwnedMapping OwnedMapping::copy_on_write(const File& file, uint64_t offset, uint64_t size) {
  return {size, MAP_PRIVATE, file.fd(), offset};
}

OwnedMapping::~OwnedMapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

void OwnedMapping::move_over(std::byte* target) {
  const size_t size = bytes_.size();
  if (mremap(bytes_.data(), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, target) == MAP_FAILED) {
    const int error = errno;
    restore_if_unmapped(target, bytes_);
    fail_to(error, "move the workers' shared copy into place");
  }
  bytes_ = {};
}

void revert_to_file(std::span<std::byte> pages) {
  if (madvise(pages.data(), pages.size(), MADV_DONTNEED) != 0) fail_to(errno, "free copied pages");
}

void read_whole(int fd, uint64_t offset, std::span<std::byte> into) {
  const auto count = pread(fd, into.data(), into.size(), static_cast<off_t>(offset));
  if (count != std::ssize(into)) fail_to(count < 0 ? errno : EIO, "read the workers' shared copy");
}

void write_whole(const File& file, uint64_t offset, std::span<const std::byte> bytes) {
  constexpr const char* kAction = "write the workers' shared copy";
  // Past ulimit -f the kernel would send SIGXFSZ.
  if (offset + bytes.size() > file_size_limit()) fail_to(EFBIG, kAction);
  while (!bytes.empty()) {
    const auto count = pwrite(file.fd(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count <= 0) fail_to(count < 0 ? errno : ENOSPC, kAction);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

}  // namespace shmpool::os
