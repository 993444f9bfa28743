#include "sweep/regions.h"

#include <bit>
#include <map>
#include <mutex>

#include "os/os.h"

namespace shmpool::sweep::regions {
namespace {

constexpr size_t kSmallest = 256 << 10;

struct Registry {
  std::mutex mutex;
  std::map<void*, Region> live;
  uint64_t next_serial = 0;
};

// It is never destroyed, since Python frees regions until the process ends.
Registry& registry() {
  static Registry* const made = [] {
    const auto unlock = [] { registry().mutex.unlock(); };
    os::on_fork([] { registry().mutex.lock(); }, unlock, unlock);
    return new Registry;
  }();
  return *made;
}

}  // namespace

void note_allocated(void* start, size_t size) noexcept try {
  if (start == nullptr || size < kSmallest) return;
  if (std::bit_cast<uintptr_t>(start) % os::page_size() != 0 || size % os::page_size() != 0) return;
  Registry& known = registry();
  const std::scoped_lock lock(known.mutex);
  known.live[start] = {.bytes = {static_cast<std::byte*>(start), size},
                       .serial = known.next_serial++};
} catch (const std::exception&) {
  return;  // A region that is not known is never swept.
}

void note_freed(void* start, size_t size) noexcept try {
  if (size < kSmallest) return;
  const std::scoped_lock lock(registry().mutex);
  registry().live.erase(start);
} catch (const std::exception&) {
  return;  // Only making the registry can fail, and then no region is known.
}

std::vector<Region> all() {
  const std::scoped_lock lock(registry().mutex);
  std::vector<Region> found;
  found.reserve(registry().live.size());
  for (const auto& [start, region] : registry().live) found.push_back(region);
  return found;
}

bool is_live(const Region& region) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().live.find(region.bytes.data());
  return found != registry().live.end() && found->second.serial == region.serial;
}

}  // namespace shmpool::sweep::regions
