#include "pool/private_pages.h"

#include <cstdio>
#include <cstdlib>

#include "os/errors.h"

namespace shmpool {

void PrivatePages::add(std::span<std::byte> bytes) {
  const uint64_t offset = bytes.data() - segment_.mapping().at(0);
  const uint64_t start = round_up(offset, os::page_size());
  const uint64_t end = (offset + bytes.size()) / os::page_size() * os::page_size();
  invariant(start < end, "a private block has a whole page");
  by_block_.try_emplace(bytes.data(), Pages{.range = {.offset = start, .size = end - start}});
}

bool PrivatePages::remove(std::span<std::byte> bytes) {
  const Pages pages = by_block_.extract(bytes.data()).mapped();
  return !pages.copy_on_write || remap(pages.range, os::Sharing::kShared);
}

void PrivatePages::before_fork() {
  for (auto& [block, pages] : by_block_) {
    pages.copy_on_write = pages.copy_on_write || remap(pages.range, os::Sharing::kCopyOnWrite);
  }
}

void PrivatePages::in_child() const {
  for (const auto& [block, pages] : by_block_) {
    if (pages.copy_on_write) continue;
    std::fputs(
        "shmpool could not give a forked process its own copy of a batch's numpy array, and ends"
        " that process. Raise ulimit -v or vm.max_map_count, or keep array.copy() instead.\n",
        stderr);
    std::_Exit(1);
  }
}

bool PrivatePages::remap(Range range, os::Sharing sharing) const {
  return segment_.mapping().remap(segment_.file(), range.offset, range.size, sharing);
}

}  // namespace shmpool
