#include "limits/headroom.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <sstream>
#include <system_error>
#include <utility>

#include "os/errors.h"

namespace shmpool {
namespace {

constexpr uint64_t kStep = 2 << 20;
constexpr uint64_t kLargestMargin = 512 << 20;
constexpr uint64_t kNoLimit = uint64_t{1} << 62;  // v1 writes "no limit" as a huge number

uint64_t minus(uint64_t from, uint64_t taken) { return from - std::min(from, taken); }

// The number that follows `skipped` other words.
std::optional<uint64_t> number(const std::string& text, int skipped = 0) {
  std::istringstream words(text);
  std::string word;
  for (; skipped >= 0; --skipped) words >> word;
  uint64_t value = 0;  // a stream would take a minus sign, and wrap around
  const auto parsed = std::from_chars(word.data(), word.data() + word.size(), value);
  return words && parsed.ec == std::errc() ? std::optional(value) : std::nullopt;
}

std::optional<uint64_t> number_in(const std::string& path) { return number(os::read_text(path)); }

// The number in that column of the line that starts with `key`.
std::optional<uint64_t> field(const std::string& text, const std::string& key, int column = 1) {
  const auto at = ("\n" + text).find("\n" + key + " ");
  return at == std::string::npos ? std::nullopt : number(text.substr(at), column);
}

// Below the margin of a large request, so that such a request does not itself make memory short.
uint64_t short_below(uint64_t limit) { return std::min(limit / 10, kLargestMargin); }

// Doubtful memory counts as free here. A cache that fills whatever is left would otherwise keep
// memory short for good, and would take over all that we gave back.
bool is_near(const MemoryLimit& room) {
  return room.available + room.doubtful < short_below(room.limit);
}

// A few hundredths of a limit are always kernel memory, and explain no refusal.
void add_doubt(MemoryLimit& room, uint64_t size, const char* doubt) {
  if (size < room.limit / 32) return;
  room.doubt = doubt;
  room.doubtful = size;
}

// The lowest limit that is set on one cgroup, with nothing yet known about its use.
std::optional<MemoryLimit> limit_of(const Cgroups& cgroups, const std::string& group) {
  MemoryLimit room;
  room.limit = kNoLimit;
  const auto lower_to = [&](std::optional<uint64_t> limit, const std::string& source) {
    if (!limit || *limit >= room.limit) return false;
    room.limit = *limit;
    room.source = source;
    return true;
  };
  const std::string hard = group + (cgroups.v1 ? "/memory.limit_in_bytes" : "/memory.max");
  lower_to(number_in(hard), hard);
  if (!cgroups.v1) {
    const std::string high = group + "/memory.high";
    room.throttles = lower_to(number_in(high), high);
  } else if (room.limit < kNoLimit || cgroups.directories.size() == 1) {
    // In a container, v1 shows the limit of an unmounted ancestor only in memory.stat.
    const std::string stat = group + "/memory.stat";
    lower_to(field(os::read_text(stat), "hierarchical_memory_limit"), stat);
  }
  return room.limit < kNoLimit ? std::optional(room) : std::nullopt;
}

uint64_t charged_to(const Cgroups& cgroups, const std::string& group) {
  return number_in(group + (cgroups.v1 ? "/memory.usage_in_bytes" : "/memory.current")).value_or(0);
}

// v1 gives a cgroup's kernel memory as one figure. The part of it that exceeds all the
// unreclaimable kernel memory of the machine can only be reclaimable slab.
uint64_t surely_reclaimable(uint64_t kernel, const std::string& meminfo) {
  uint64_t fixed = 0;
  for (const char* key :
       {"SUnreclaim:", "KernelStack:", "PageTables:", "SecPageTables:", "Percpu:"}) {
    fixed += field(meminfo, key).value_or(0) * 1024;
  }
  return std::min(minus(kernel, fixed), field(meminfo, "SReclaimable:").value_or(0) * 1024);
}

// Fills in how much of a cgroup's limit is available.
MemoryLimit measured(MemoryLimit room, const Cgroups& cgroups, const std::string& group,
                     const std::string& root) {
  const uint64_t charged = charged_to(cgroups, group);
  const std::string stat = os::read_text(group + "/memory.stat");
  const std::string prefix = cgroups.v1 ? "total_" : "";
  uint64_t cache = field(stat, prefix + "active_file").value_or(0) +
                   field(stat, prefix + "inactive_file").value_or(0) +
                   field(stat, "slab_reclaimable").value_or(0);
  if (stat.empty()) {
    add_doubt(room, charged,
              "page cache, which this kernel does not report apart from other memory");
  } else if (cgroups.v1) {
    const uint64_t kernel = number_in(group + "/memory.kmem.usage_in_bytes").value_or(0);
    const uint64_t slab = surely_reclaimable(kernel, os::read_text(root + "/proc/meminfo"));
    cache += slab;
    add_doubt(room, kernel - slab,
              "kernel memory, which cgroup v1 counts as used though much of it may be cached "
              "directory entries");
  }
  room.available = minus(room.limit, minus(charged, cache));
  return room;
}

}  // namespace

Headroom::Headroom(std::string root, bool check, Cgroups cgroups)
    : root_(std::move(root)), check_(check), cgroups_(std::move(cgroups)) {
  if (const char* ranks = std::getenv("LOCAL_WORLD_SIZE")) {
    ranks_ = std::clamp<uint64_t>(number(ranks).value_or(1), 1, 1024);
  }
}

MemoryLimit Headroom::host() const {
  const std::string source = root_ + "/proc/meminfo";
  const std::string meminfo = os::read_text(source);
  if (meminfo.empty()) {
    // As under systemd's ProcSubset=pid. The page cache is then unknown, so only shared memory
    // counts as used.
    const os::MachineMemory memory = os::machine_memory();
    return {.limit = memory.total,
            .available = minus(memory.total, memory.shared),
            .source = "sysinfo"};
  }
  const auto total = field(meminfo, "MemTotal:");
  auto available = field(meminfo, "MemAvailable:");
  if (!available && !check_) available = field(meminfo, "MemFree:");
  if (!total || !available) {
    throw std::system_error(
        ENOENT, std::generic_category(),
        "shmpool could not find MemAvailable in " + source +
            (total && check_ ? ". Set SHMPOOL_MEMORY_CHECK=0 to do without it" : ""));
  }
  MemoryLimit room{.limit = *total * 1024, .available = *available * 1024, .source = source};
  // Each line has a name, a type and a value. The cache never shrinks below c_min.
  const std::string arc = os::read_text(root_ + "/proc/spl/kstat/zfs/arcstats");
  add_doubt(room, minus(field(arc, "size", 2).value_or(0), field(arc, "c_min", 2).value_or(0)),
            "ZFS's cache, which the kernel counts as used");
  return room;
}

std::optional<MemoryLimit> Headroom::cgroup() const {
  std::optional<MemoryLimit> tightest;
  for (const auto& group : cgroups_.directories) {
    const auto limit = limit_of(cgroups_, group);
    if (!limit) continue;
    MemoryLimit room = measured(*limit, cgroups_, group, root_);
    if (!tightest || room.available < tightest->available) tightest = std::move(room);
  }
  return tightest;
}

MemoryLimit Headroom::tightest() const {
  const MemoryLimit machine = host();
  const MemoryLimit job = cgroup().value_or(machine);
  return job.available <= machine.available ? job : machine;
}

std::optional<uint64_t> Headroom::oom_kills() const {
  if (!cgroup()) return field(os::read_text(root_ + "/proc/vmstat"), "oom_kill");
  for (const auto& group : cgroups_.directories) {
    const auto events =
        os::read_text(group + (cgroups_.v1 ? "/memory.oom_control" : "/memory.events"));
    if (const auto kills = field(events, "oom_kill")) return kills;
  }
  return {};
}

uint64_t Headroom::spare_under(const MemoryLimit& room, uint64_t whole) const {
  // Workers build their next batches in private memory, so a large request needs a large
  // margin. A small one must still pass where memory is tight, as it does on stock torch.
  // Besides, every rank may be one unchecked step ahead.
  const uint64_t margin = std::min(4 * std::min(whole, kLargestMargin / 4), room.limit / 8) +
                          (2 * ranks_ * std::min(whole, kStep));
  return minus(room.available, margin);
}

void Headroom::require(uint64_t size, uint64_t whole) const {
  if (!check_) return;
  const auto check = [&](const char* name, const MemoryLimit& room) {
    if (size > spare_under(room, whole)) throw Shortage(name, room.limit, room.available);
  };
  if (const auto room = cgroup()) check("cgroup", *room);
  check("host", host());
}

uint64_t Headroom::spare(uint64_t whole) const {
  if (!check_) return os::kUnlimited;
  const auto room = cgroup();
  return std::min(room ? spare_under(*room, whole) : os::kUnlimited, spare_under(host(), whole));
}

bool Headroom::is_short() const {
  const auto is_near_its_limit = [&](const std::string& group) {
    const auto room = limit_of(cgroups_, group);
    // memory.stat is the costly file, and it only ever adds to what is available.
    return room && minus(room->limit, charged_to(cgroups_, group)) < short_below(room->limit) &&
           is_near(measured(*room, cgroups_, group, root_));
  };
  try {
    return check_ &&
           (std::ranges::any_of(cgroups_.directories, is_near_its_limit) || is_near(host()));
  } catch (const std::system_error&) {
    return false;
  }
}

void Headroom::reserve(const os::File& file, uint64_t offset, uint64_t size, uint64_t whole) const {
  // Small steps also get through a stream of signals: before Linux 6.11 each one undoes the call.
  for (uint64_t done = 0; done < size; done += kStep) {
    require(size - done, whole);
    try {
      file.reserve(offset + done, std::min(kStep, size - done));
    } catch (const std::system_error& error) {
      const int code = error.code().value();
      if (code == ENOSPC || code == EDQUOT || code == ENOMEM) throw Shortage("file_system", 0);
      if (code == EFBIG) throw Shortage("file_size", os::file_size_limit());
      throw;
    }
  }
}

}  // namespace shmpool
