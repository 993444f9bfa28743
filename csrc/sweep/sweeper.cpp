#include "sweep/sweeper.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "limits/text.h"
#include "os/errors.h"
#include "os/process_state.h"
#include "os/threads.h"
#include "sweep/pages.h"

namespace shmpool::sweep {
namespace {

constexpr uint64_t kMillisecond = 1'000'000;
constexpr uint64_t kLongestSweep = 25 * kMillisecond;     // or a tenth of the last batch's time
constexpr uint64_t kShortestSweep = 10 * kMillisecond;    // a standstill takes about one
constexpr uint64_t kSpareBudget = 50 * kMillisecond;      // with more, passes are half as long
constexpr uint64_t kBetweenPasses = 2000 * kMillisecond;  // where no growth prompts one
constexpr uint64_t kLeastGrowth = 4 << 20;                // between two sweeps
constexpr uint64_t kAllowance = 14 << 20;                 // of copied pages, for each worker
constexpr uint64_t kMostSteps = 6;                        // of a pass
constexpr uint64_t kMostPatience = 8;
constexpr uint64_t kRoomPerWorker = 24 << 20;  // with less headroom than this, memory is short

uint64_t faulted_bytes() { return os::thread_page_faults() * os::page_size(); }

// Each adopted region is a mapping. Half of those that the kernel allows are left to the program.
uint64_t most_mappings() {
  return text::number(text::of("/proc/sys/vm/max_map_count")).value_or(65530) / 2;
}

}  // namespace

// What lasts for one call. Looking at pagemap needs no standstill, so that comes only when needed.
struct Sweeper::Sweep {
  os::PageMap pagemap{"/proc/self"};
  std::vector<os::PageState> states;
  std::optional<Standstill> still;
  uint64_t mappings_left = 0;
  bool may_write = true;
};

Sweeper::Sweeper(std::shared_ptr<SharedCopy> copy, Headroom headroom, const void* interpreter)
    : copy_(std::move(copy)),
      headroom_(std::move(headroom)),
      interpreter_(interpreter),
      shares_(copy_->regions().size()),
      budget_(copy_->workers()),
      faulted_at_pass_(faulted_bytes()) {}

void Sweeper::between_batches(uint64_t idle) {
  budget_.note_idle(idle);
  const uint64_t now = os::now();
  const uint64_t batch_time = now - std::exchange(last_call_, now);
  try {
    if (!is_due(now)) return;
    last_wait_ = 0;
    run(std::max(kLongestSweep, batch_time / 10));
  } catch (const std::exception& error) {
    obstacle_ = error.what();
    found_ = 0;
    end_pass();
  }
  pay_for_cpu();
  // The wait is paid for last, or it might leave no time for the work that it was made for.
  budget_.spend(last_wait_);
  if (is_short_) budget_.forgive_debt();
}

bool Sweeper::is_due(uint64_t now) {
  if (now < next_count_) return false;
  next_count_ = now + kMillisecond;
  if (pid_ != os::process_id()) return false;
  const uint64_t faulted = faulted_bytes();
  const uint64_t growth = faulted - faulted_at_pass_;
  if (passed_at_ == 0 && growth < kLeastGrowth) return false;
  paid_until_ = os::thread_time();
  if (now >= next_look_time_ || faulted >= next_look_faulted_) look_at_headroom(now, faulted);
  due_ = regions_due(growth);
  if (due_ <= next_) return false;
  if (is_short_) return true;
  budget_.earn();
  if (budget_.exceeds(last_wait_ + kShortestSweep)) return true;
  next_count_ = now + (10 * kMillisecond);
  return false;
}

// A page that is often read is copied once in each pass, so long passes cost least. The
// worker's copies come to half of a pass's growth, and those of all the workers may come to half a
// copy of the regions, beside their allowance.
uint64_t Sweeper::growth_in_a_pass() const {
  const uint64_t size = copy_->size();
  return patience_ * std::min(size / 3, (size / copy_->workers()) + (2 * kAllowance));
}

// A pass keeps step with the growth, so that the worker's memory stays level.
size_t Sweeper::regions_due(uint64_t growth) const {
  // A worker that has copied all that it reads grows no more, and must still give that back.
  const bool is_stale = passed_at_ > 0 && last_call_ - passed_at_ >= patience_ * kBetweenPasses;
  if (is_stale && (is_short_ || growth < kLeastGrowth)) return shares_.size();
  if (is_short_) {
    const uint64_t least = patience_ * std::max(kLeastGrowth, copy_->size() / 64);
    return next_ > 0 || growth >= least ? shares_.size() : 0;
  }
  // Adopting a region costs as much however few pages it frees. So the first pass waits until the
  // workers have made one and a half copies, and then goes as fast as the budget allows.
  if (!has_adopted_) {
    const uint64_t least = 3 * copy_->size() / std::max<uint64_t>(9, 2 * copy_->workers());
    return next_ > 0 || growth >= patience_ * least ? shares_.size() : 0;
  }
  const uint64_t whole = growth_in_a_pass() / (budget_.exceeds(kSpareBudget) ? 2 : 1);
  const uint64_t steps = std::clamp<uint64_t>(whole / kLeastGrowth, 1, kMostSteps);
  return shares_.size() * std::min(steps, growth * steps / whole) / steps;
}

// The next look comes before the workers together can have used half of what is to spare.
void Sweeper::look_at_headroom(uint64_t now, uint64_t faulted) {
  const uint64_t needed = kRoomPerWorker * copy_->workers();
  const uint64_t spare = headroom_.spare(0);
  is_short_ = spare < needed || headroom_.is_short();
  const uint64_t share = is_short_ ? 0 : (spare - needed) / (2 * copy_->workers());
  next_look_faulted_ = faulted + std::max(share, kLeastGrowth);
  next_look_time_ = now + (1000 * kMillisecond);
}

// A pass that falls well behind the growth is given up. All workers then keep the same first
// regions clean, and no region is written that they could not keep up with.
void Sweeper::run(uint64_t longest) {
  const uint64_t began = paid_until_;
  Sweep sweep;
  while (next_ < due_ && (is_short_ || budget_.exceeds(0))) {
    if (!is_short_ && paid_until_ - began > std::max(longest, 4 * last_wait_)) return;
    visit(sweep, next_++);
    pay_for_cpu();
  }
  // A later pass may take longer, since that makes it cheaper, and so it may yet keep up.
  const uint64_t most_growth = growth_in_a_pass() * (has_adopted_ ? 8 : 5) / 4;
  const bool is_late = faulted_bytes() - faulted_at_pass_ > most_growth;
  if (next_ < shares_.size() && !is_late) return;
  if (next_ < shares_.size() && has_adopted_)
    obstacle_ = "3% of their time is too little to keep up";
  end_pass();
}

void Sweeper::pay_for_cpu() {
  const uint64_t now = os::thread_time();
  budget_.spend(now - std::exchange(paid_until_, now));
}

void Sweeper::end_pass() {
  patience_ = found_ >= kLeastGrowth / 8 ? 1 : std::min(2 * patience_, kMostPatience);
  next_ = found_ = 0;
  has_adopted_ = given_back_ > 0;
  faulted_at_pass_ = faulted_bytes();
  passed_at_ = os::now();
}

void Sweeper::visit(Sweep& sweep, size_t index) {
  const Region& region = copy_->regions()[index];
  if (!regions::is_live(region)) return;
  const uint64_t page = os::page_size();
  sweep.states.resize(region.bytes.size() / page);
  sweep.pagemap.read(std::bit_cast<uintptr_t>(region.bytes.data()), sweep.states);
  Share& share = shares_[index];
  if (share.is_adopted) {
    if (std::ranges::none_of(sweep.states, &os::PageState::is_anonymous)) return;
    const Standstill& still = standstill(sweep);
    if (!regions::is_live(region)) return;
    count_freed(share, sweep, drop_unchanged(still, *copy_, index, sweep.states));
    return;
  }
  const uint64_t copied = std::ranges::count_if(sweep.states, &os::PageState::is_exclusive);
  if (copied > share.copied) {
    const uint64_t more = (copied - std::exchange(share.copied, copied)) * page;
    copy_->add_copied(more);
    found_ += more;
  }
  if (copied >= share.retry_at) try_to_adopt(sweep, index, copied);
}

void Sweeper::try_to_adopt(Sweep& sweep, size_t index, uint64_t copied) {
  const bool is_writer =
      sweep.may_write && copy_->is_worth_writing(index, copied * os::page_size());
  if (!is_writer && !copy_->is_written(index)) return;
  const Standstill& still = standstill(sweep);
  const Region& region = copy_->regions()[index];
  // Another thread may have freed the region before it came to rest.
  if (!regions::is_live(region) || !still.is_plain_memory(region.bytes)) return;
  if (sweep.mappings_left < 2) {
    obstacle_ = "the worker has half as many mappings as vm.max_map_count allows";
    return;
  }
  try {
    if (is_writer && !copy_->write(index, headroom_)) return;
  } catch (const Shortage&) {
    obstacle_ = "there is no room for the copy that the workers would share";
    sweep.may_write = false;
    return;
  }
  if (fault_time_ == 0) fault_time_ = measure_page_fault(*copy_, index);
  const uint64_t freed = adopt(still, *copy_, index, copied);
  shares_[index].is_adopted = freed > 0;
  shares_[index].retry_at = 2 * copied;
  if (freed == 0) return;
  sweep.mappings_left -= 2;  // It may split the mapping that it was in.
  if (!is_writer && 2 * freed >= copied) copy_->confirm(index);
  count_freed(shares_[index], sweep, freed);
}

// Waiting for other threads takes no CPU, but holds the worker up as much.
const Standstill& Sweeper::standstill(Sweep& sweep) {
  if (sweep.still) return *sweep.still;
  const auto time_asleep = [] { return own_time() - os::thread_time(); };
  const uint64_t before = time_asleep();
  const auto note_wait = [&] { last_wait_ = std::max(time_asleep(), before) - before; };
  try {
    sweep.still.emplace(interpreter_);
  } catch (const Unsafe&) {
    note_wait();
    throw;
  }
  note_wait();
  const uint64_t most = most_mappings();
  sweep.mappings_left = most - std::min<uint64_t>(most, sweep.still->mapping_count());
  return *sweep.still;
}

// Stock copies a page once too, so the sweep pays only for the faults that copy it again.
void Sweeper::count_freed(Share& share, const Sweep& sweep, uint64_t pages) {
  share.was_freed.resize(sweep.states.size());
  uint64_t again = 0;
  for (size_t page = 0; page < sweep.states.size(); ++page) {
    if (!sweep.states[page].is_exclusive()) continue;
    again += share.was_freed[page] ? 1 : 0;
    share.was_freed[page] = true;
  }
  budget_.spend(std::min(pages, again) * fault_time_);
  given_back_ += pages * os::page_size();
  found_ += pages * os::page_size();
}

}  // namespace shmpool::sweep
