#include "sweep/pages.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "os/remapping.h"
#include "os/threads.h"

namespace shmpool::sweep {
namespace {

os::OwnedMapping map_place(const SharedCopy& copy, size_t index) {
  const uint64_t size = copy.regions()[index].bytes.size();
  return os::OwnedMapping::copy_on_write(copy.file(), copy.offset_of(index), size);
}

}  // namespace

uint64_t adopt(const Standstill& /*still*/, const SharedCopy& copy, size_t index, uint64_t copied) {
  const uint64_t page = os::page_size();
  const auto own = copy.regions()[index].bytes;
  os::OwnedMapping staged = map_place(copy, index);
  std::byte* const shared = staged.bytes().data();
  std::vector<uint64_t> differing;
  for (uint64_t at = 0; at < own.size(); at += page) {
    if (std::memcmp(shared + at, &own[at], page) != 0) differing.push_back(at);
    if (differing.size() >= copied) return 0;
  }
  for (const uint64_t at : differing) std::memcpy(shared + at, &own[at], page);
  staged.move_over(own.data());
  return copied - differing.size();
}

// The file is read and not mapped a second time, which would count twice in the worker's RSS.
uint64_t drop_unchanged(const Standstill& /*still*/, const SharedCopy& copy, size_t index,
                        std::span<const os::PageState> states) {
  const uint64_t page = os::page_size();
  const auto own = copy.regions()[index].bytes;
  const int fd = copy.file().fd();  // Nothing can close it during a standstill.
  std::vector<std::byte> shared(page);
  const auto is_unchanged = [&](size_t number) {
    if (!states[number].is_anonymous()) return false;
    os::read_whole(fd, copy.offset_of(index) + (number * page), shared);
    return std::memcmp(shared.data(), &own[number * page], page) == 0;
  };
  uint64_t dropped = 0;
  for (size_t first = 0; first < states.size();) {
    size_t end = first;
    while (end < states.size() && is_unchanged(end)) ++end;
    if (end > first) os::revert_to_file(own.subspan(first * page, (end - first) * page));
    dropped += end - first;
    first = end + 1;
  }
  return dropped;
}

uint64_t measure_page_fault(const SharedCopy& copy, size_t index) {
  const uint64_t page = os::page_size();
  const os::OwnedMapping scratch = map_place(copy, index);
  const uint64_t step = 8 * page;  // about as far apart as a dataset's pages are
  const uint64_t size = scratch.bytes().size();
  volatile std::byte* const bytes = scratch.bytes().data();
  uint64_t least = os::kUnlimited;
  for (int round = 0; round < 3; ++round) {
    const uint64_t began = os::thread_time();
    // Python often reads an object before it writes the count, which makes two faults.
    for (uint64_t at = 0; at < size; at += step) bytes[at] = ~bytes[at];
    least = std::min(least, os::thread_time() - began);
    for (uint64_t at = 0; at < size; at += step)
      os::revert_to_file(scratch.bytes().subspan(at, page));
  }
  // The dataset's faults find nothing in the processor's caches, and take a little longer.
  return 9 * least / 8 / ((size + step - 1) / step);
}

}  // namespace shmpool::sweep
