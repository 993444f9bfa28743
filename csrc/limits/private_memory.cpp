#include "limits/private_memory.h"

#include <algorithm>
#include <array>
#include <span>
#include <system_error>
#include <utility>

#include "limits/text.h"
#include "os/pagemap.h"

namespace shmpool {
namespace {

constexpr uint64_t kProbePages = 64;

// The directory of the process that this one is a fork of. Empty if it has called exec since.
std::string forked_from(const std::string& process) {
  constexpr uint64_t kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  const std::string stat = text::of(process + "/stat");
  const auto fields = text::split(stat.substr(stat.rfind(')') + 1), ' ');
  const auto state = std::ranges::find_if(fields, [](auto& field) { return !field.empty(); });
  if (fields.end() - state < 7) return "";
  const bool is_fork = (text::number(state[6]).value_or(0) & kForkedWithoutExec) != 0;
  return is_fork ? "/proc/" + state[1] : "";
}

bool has_forks(const std::string& process) {
  const std::string pid = text::split(text::of(process + "/stat") + " ", ' ').front();
  const auto children = text::split(text::of(process + "/task/" + pid + "/children"), ' ');
  return std::ranges::any_of(children, [](const std::string& child) {
    return !child.empty() && !forked_from("/proc/" + child).empty();
  });
}

}  // namespace

uint64_t private_bytes(int pid) {
  PrivateMemory memory("/proc/" + std::to_string(pid), 65536);
  memory.advance(os::kUnlimited);
  return memory.bytes().value_or(0);
}

PrivateMemory::PrivateMemory(std::string process, uint64_t most_probes)
    : process_(std::move(process)), most_probes_(most_probes) {}

void PrivateMemory::advance(uint64_t time) try {
  anonymous_ = os::anonymous_bytes(process_);
  if (probes_.empty()) {
    anonymous_at_start_ = anonymous_;
    begin_pass();
    if (probes_.empty()) sum_ = static_cast<double>(anonymous_);
  }
  if (!probes_.empty()) read_probes(time);
  if (!probes_.empty()) return;
  inherited_ = anonymous_at_start_ - std::min(anonymous_at_start_, static_cast<uint64_t>(sum_));
  own_ = anonymous_at_start_ - *inherited_;
} catch (const std::system_error&) {
  probes_.clear();
  inherited_ = 0;
  own_ = 0;
}

std::optional<uint64_t> PrivateMemory::bytes() const {
  if (!inherited_) return {};
  // What has gone since the last pass may have been the parent's.
  return std::max(own_, anonymous_ - std::min(anonymous_, *inherited_));
}

// A process that is no fork needs no probes. Those of a fork lie evenly in each mapping, and a vast
// mapping gets no more than a large one, since it may be empty.
void PrivateMemory::begin_pass() {
  sum_ = 0;
  parent_ = forked_from(process_);
  if (parent_.empty()) return;
  if (!has_forks(process_)) parent_.clear();
  auto ranges = os::mapped_ranges(process_);
  std::erase_if(ranges, [](const auto& range) { return !range.is_private_data; });
  const uint64_t page = os::page_size();
  uint64_t most = most_probes_;
  const auto probes_in = [&](const os::MappedRange& range) {
    return std::min(most, (((range.end - range.start) / page) + kProbePages - 1) / kProbePages);
  };
  const auto further_probes = [&] {
    uint64_t count = 0;
    for (const auto& range : ranges) count += probes_in(range) - 1;
    return count;
  };
  while (most > 1 && further_probes() > most_probes_) most = most * 3 / 4;
  for (const auto& range : ranges) {
    const uint64_t pages = (range.end - range.start) / page;
    const uint64_t count = probes_in(range);
    for (uint64_t each = 0; each < count; ++each) {
      const uint64_t first = pages * each / count;
      const uint64_t covered = (pages * (each + 1) / count) - first;
      const uint64_t read = std::min(covered, kProbePages);
      probes_.push_back(
          {.start = range.start + ((first + ((covered - read) / 2)) * page),
           .pages = read,
           .weight = static_cast<double>(covered * page) / static_cast<double>(read)});
    }
  }
}

// A process with forks of its own shares pages downwards too. Those are its own, and can be told by
// the parent, which shares nothing at that address.
void PrivateMemory::read_probes(uint64_t time) {
  const uint64_t began = os::now();
  const os::PageMap own(process_);
  const auto parent = parent_.empty() ? std::nullopt : std::optional(os::PageMap(parent_));
  std::array<os::PageState, kProbePages> ours;
  std::array<os::PageState, kProbePages> parents;
  do {
    const Probe probe = probes_.back();
    probes_.pop_back();
    own.read(probe.start, std::span(ours).first(probe.pages));
    if (parent) parent->read(probe.start, std::span(parents).first(probe.pages));
    for (uint64_t each = 0; each < probe.pages; ++each) {
      const bool is_parents =
          !parent || (parents[each].is_anonymous() && !parents[each].is_exclusive());
      if (ours[each].is_exclusive() || (ours[each].is_anonymous() && !is_parents)) {
        sum_ += probe.weight;
      }
    }
  } while (!probes_.empty() && os::now() - began < time);
}

}  // namespace shmpool
