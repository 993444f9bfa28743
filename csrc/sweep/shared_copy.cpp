#include "sweep/shared_copy.h"

#include <algorithm>
#include <utility>

namespace shmpool::sweep {
namespace {

constexpr uint64_t kLeastRegions = 16 << 20;
constexpr uint64_t kLeastCopied = 32 << 20;  // by all the workers together

std::vector<uint64_t> offsets_of(const std::vector<Region>& regions) {
  std::vector<uint64_t> offsets{0};
  for (const Region& region : regions) offsets.push_back(offsets.back() + region.bytes.size());
  return offsets;
}

}  // namespace

std::shared_ptr<SharedCopy> SharedCopy::for_workers(uint64_t workers) {
  if (workers < 2) return nullptr;
  std::vector<Region> known = regions::all();
  if (offsets_of(known).back() < kLeastRegions) return nullptr;
  return std::make_shared<SharedCopy>(std::move(known), workers);
}

SharedCopy::SharedCopy(std::vector<Region> regions, uint64_t workers)
    : regions_(std::move(regions)),
      offsets_(offsets_of(regions_)),
      workers_(workers),
      file_(os::File::in_memory("shmpool-sweep")),
      table_(os::OwnedMapping::shared_with_forks(sizeof(Totals) +
                                                 (regions_.size() * sizeof(State)))) {}

SharedCopy::Totals& SharedCopy::totals() const {
  return *reinterpret_cast<Totals*>(table_.bytes().data());
}

std::atomic<SharedCopy::State>& SharedCopy::state_of(size_t index) const {
  return reinterpret_cast<std::atomic<State>*>(table_.bytes().data() + sizeof(Totals))[index];
}

bool SharedCopy::is_worth_writing(size_t index, uint64_t copied) const {
  // Where a dataset changes what it reads, one worker's bytes are of no use to the others. So the
  // writers go only so far ahead of the regions that have proved useful.
  const uint64_t most_written = std::max(kLeastRegions, size() / 8) + (2 * totals().confirmed);
  return state_of(index) == State::kEmpty && copied * workers_ >= regions_[index].bytes.size() &&
         totals().copied >= kLeastCopied && totals().written < most_written;
}

bool SharedCopy::write(size_t index, const Headroom& headroom) {
  const auto bytes = regions_[index].bytes;
  std::atomic<State>& state = state_of(index);
  State empty = State::kEmpty;
  if (!state.compare_exchange_strong(empty, State::kClaimed)) return false;
  try {
    // Every worker may be writing a region at this moment.
    headroom.require(bytes.size(), bytes.size() * workers_);
    os::write_whole(file_, offsets_[index], bytes);
  } catch (const std::exception&) {
    file_.punch(offsets_[index], bytes.size());
    state = State::kEmpty;
    throw;
  }
  totals().written += bytes.size();
  state = State::kWritten;
  return true;
}

bool SharedCopy::is_written(size_t index) const { return state_of(index) >= State::kWritten; }

void SharedCopy::confirm(size_t index) {
  if (state_of(index).exchange(State::kConfirmed) == State::kWritten) {
    totals().confirmed += regions_[index].bytes.size();
  }
}

}  // namespace shmpool::sweep
