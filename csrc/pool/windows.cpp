#include "pool/windows.h"

#include <algorithm>
#include <functional>
#include <span>

namespace shmpool {
namespace {

// Amounts of address space below this are not worth a system call.
constexpr uint64_t kLeeway = 32 << 20;
// One call of close_idle() makes at most about this many more mappings.
constexpr uint64_t kMostCuts = 256;

Range from_to(uint64_t start, uint64_t end) { return {.offset = start, .size = end - start}; }

bool covers(Range outer, Range inner) {
  return outer.offset <= inner.offset && inner.end() <= outer.end();
}

// The counts of the slabs that `size` bytes touch, from `offset` in their window.
std::span<uint32_t> touched(std::span<uint32_t> pins, uint64_t offset, uint64_t size) {
  return pins.first(round_up(offset + size, kSlab) / kSlab).subspan(offset / kSlab);
}

bool is_pinned(uint32_t pins) { return pins > 0; }

}  // namespace

bool Windows::Window::is_idle() const { return std::ranges::none_of(pins, is_pinned); }

size_t Windows::Window::first_cut(size_t least) const {
  for (auto end = pins.begin(); end != pins.end();) {
    const auto start = std::find_if_not(end, pins.end(), is_pinned);
    end = std::find_if(start, pins.end(), is_pinned);
    if (start == end) break;
    if (start == pins.begin()) return end == pins.end() ? 0 : end - pins.begin();
    if (end == pins.end() || std::cmp_greater_equal(end - start, least))
      return start - pins.begin();
  }
  return 0;
}

std::byte* Windows::pin(Range range) noexcept {
  for (Window& window : windows_) {
    if (!covers(window.range, range)) continue;
    const uint64_t offset = range.offset - window.range.offset;
    for (uint32_t& pins : touched(window.pins, offset, range.size))
      idle_bytes_ -= pins++ == 0 ? kSlab : 0;
    return window.mapping.at(offset);
  }
  return nullptr;
}

void Windows::unpin(const std::byte* address, uint64_t size) noexcept {
  for (Window& window : windows_) {
    const uint64_t offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(window.mapping.at(0));
    if (offset >= window.range.size) continue;
    for (uint32_t& pins : touched(window.pins, offset, size))
      idle_bytes_ += --pins == 0 ? kSlab : 0;
    break;
  }
  if (idle_bytes_ > next_check_) close_idle_if_many();
}

void Windows::open(Range range, bool tight) {
  Range slabs = from_to(range.offset / kSlab * kSlab, round_up(range.end(), kSlab));
  if (!tight) {
    const uint64_t allowed = allowance();
    if (idle_bytes_ > allowed) close_idle();
    // The reach grows with what is mapped, so the number of windows grows with its logarithm.
    const uint64_t least = std::min(kLeeway, segment_.header().reserved_bytes.load());
    const uint64_t reach = std::min(std::max(least, mapped_bytes_ / 8), allowed / 4);
    // After a large block, the next would often cross the window's end and leave the rest unused.
    if (range.size <= reach / 4) slabs = widened(slabs, reach / kSlab * kSlab);
    slabs = absorb_idle(slabs);
  }
  windows_.push_back({.range = slabs,
                      .mapping = segment_.map(slabs),
                      .pins = std::vector<uint32_t>(slabs.size / kSlab)});
  recount();
}

// Adds up to `reach` bytes on either side, as far as no other window has them.
Range Windows::widened(Range slabs, uint64_t reach) const {
  uint64_t start = slabs.offset - std::min(slabs.offset, reach);
  uint64_t end = std::min(slabs.end() + reach, segment_.layout().payload_size);
  for (const Window& window : windows_) {
    if (window.range.offset < slabs.offset) start = std::max(start, window.range.end());
    if (window.range.end() > slabs.end()) end = std::min(end, window.range.offset);
  }
  return from_to(std::min(start, slabs.offset), std::max(end, slabs.end()));
}

// Closes the idle windows that overlap `slabs`, and returns a range that covers them all. Blocks of
// varying sizes thus end up in a few large windows. Neighbouring blocks have one slab in common,
// and their windows stay, so that they keep their page tables.
Range Windows::absorb_idle(Range slabs) {
  Range whole = slabs;
  std::erase_if(windows_, [&](const Window& window) {
    const Range& own = window.range;
    const bool overlaps =
        std::max(own.offset, slabs.offset) + kSlab < std::min(own.end(), slabs.end());
    if (!(overlaps || covers(whole, own)) || !window.is_idle()) return false;
    whole = from_to(std::min(whole.offset, own.offset), std::max(whole.end(), own.end()));
    return true;
  });
  recount();
  return whole;
}

// How many idle bytes may stay mapped: a quarter more than the pool has reserved, less what is
// pinned. Under RLIMIT_AS, three quarters of the addresses that are not in use stay free as well.
uint64_t Windows::allowance() const noexcept try {
  const uint64_t reserved = segment_.header().reserved_bytes;
  const uint64_t unpinned = reserved - std::min(reserved, mapped_bytes_ - idle_bytes_);
  return std::min(unpinned + (reserved / 4) + (2 * kLeeway),
                  (os::address_space_left() / 4) + (idle_bytes_ / 4));
} catch (const std::exception&) {
  return 0;
}

void Windows::close_idle_if_many() noexcept {
  if (idle_bytes_ > kLeeway && idle_bytes_ > allowance()) close_idle();
  next_check_ = idle_bytes_ + kLeeway;
}

void Windows::close_idle() noexcept {
  const size_t least = mapped_bytes_ / kSlab / kMostCuts;
  try {
    for (size_t index = 0; index < windows_.size(); ++index) {
      const size_t cut = windows_[index].first_cut(least);
      if (cut == 0) continue;
      // All that can throw comes before the split, since a part that was dropped would be unmapped.
      windows_.reserve(windows_.size() + 1);
      Window& head = windows_[index];
      std::vector pins(head.pins.begin() + static_cast<ptrdiff_t>(cut), head.pins.end());
      const Range tail = from_to(head.range.offset + (cut * kSlab), head.range.end());
      head.range.size -= tail.size;
      head.pins.resize(cut);
      windows_.push_back(
          {.range = tail, .mapping = head.mapping.split(head.range.size), .pins = std::move(pins)});
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): whole windows can still go
  }
  std::erase_if(windows_, std::mem_fn(&Window::is_idle));
  recount();
  next_check_ = idle_bytes_ + kLeeway;
}

void Windows::recount() noexcept {
  std::ranges::sort(windows_, std::greater(), [](const Window& each) { return each.range.size; });
  mapped_bytes_ = idle_bytes_ = 0;
  for (const Window& window : windows_) {
    mapped_bytes_ += window.range.size;
    idle_bytes_ += std::ranges::count(window.pins, 0U) * kSlab;
  }
}

}  // namespace shmpool
