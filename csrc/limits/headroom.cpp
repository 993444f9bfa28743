#include "limits/headroom.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <sstream>
#include <string_view>
#include <system_error>
#include <utility>

#include "os/errors.h"

namespace shmpool {
namespace {

constexpr uint64_t kStep = 2 << 20;
constexpr uint64_t kLargestMargin = 512 << 20;

std::string text_of(const std::string& path) { return os::read_text(path).value_or(""); }

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

std::optional<uint64_t> number(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  uint64_t value = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), value);
  return result.ec == std::errc() ? std::optional(value) : std::nullopt;
}

// The number on the line that starts with `key`.
std::optional<uint64_t> field(const std::string& text, const std::string& key) {
  const auto at = ("\n" + text).find("\n" + key + " ");
  if (at == std::string::npos) return {};
  return number(std::string_view(text).substr(at + key.size()));
}

bool lists_memory(const std::string& controllers) {
  return ("," + controllers + ",").find(",memory,") != std::string::npos;
}

// mountinfo writes a space or a backslash as three octal digits.
std::string unescaped(std::string path) {
  for (auto at = path.find('\\'); at != std::string::npos; at = path.find('\\', at + 1)) {
    path.replace(at, 4, 1, static_cast<char>(std::stoi(path.substr(at + 1, 3), nullptr, 8)));
  }
  return path == "/" ? "" : path;
}

// The directory of the cgroup at `path`, and those of its ancestors that are mounted.
std::vector<std::string> directories_of(const std::string& root, const std::string& path, bool v1) {
  std::vector<std::string> longest;
  for (const auto& line : split(text_of(root + "/proc/self/mountinfo"), '\n')) {
    const auto fields = split(line, ' ');
    const auto dash = std::ranges::find(fields, "-");
    if (dash - fields.begin() < 6 || fields.end() - dash < 4) continue;
    if (v1 ? dash[1] != "cgroup" || !lists_memory(dash[3]) : dash[1] != "cgroup2") continue;
    const std::string top = unescaped(fields[3]);
    if (!(path + "/").starts_with(top + "/")) continue;
    std::vector<std::string> found{root + unescaped(fields[4])};
    for (const auto& name : split(path.substr(top.size()), '/')) {
      if (!name.empty()) found.insert(found.begin(), found.front() + "/" + name);
    }
    if (found.size() > longest.size()) longest = std::move(found);
  }
  return longest;
}

}  // namespace

Headroom::Headroom(std::string root) : root_(std::move(root)) {
  // A hybrid host lists both hierarchies, and has its memory controller on v1.
  std::string path;
  for (const auto& line : split(text_of(root_ + "/proc/self/cgroup"), '\n')) {
    const auto fields = split(line, ':');
    if (fields.size() < 3 || v1_) continue;
    v1_ = lists_memory(fields[1]);
    if (v1_ || fields[1].empty()) path = line.substr(fields[0].size() + fields[1].size() + 2);
  }
  groups_ = directories_of(root_, path, v1_);
  if (const char* ranks = std::getenv("LOCAL_WORLD_SIZE")) {
    ranks_ = std::clamp<uint64_t>(number(ranks).value_or(1), 1, 1024);
  }
}

MemoryLimit Headroom::host() const {
  const std::string source = root_ + "/proc/meminfo";
  const std::string text = text_of(source);
  const auto total = field(text, "MemTotal:");
  const auto available = field(text, "MemAvailable:");
  if (!total || !available) {
    throw std::system_error(ENOENT, std::generic_category(),
                            "shmpool could not find MemAvailable in " + source);
  }
  return {.limit = *total * 1024, .available = *available * 1024, .source = source};
}

std::optional<MemoryLimit> Headroom::cgroup() const {
  constexpr uint64_t kNoLimit = uint64_t{1} << 62;  // v1 writes "no limit" as a huge number
  std::optional<MemoryLimit> tightest;
  for (const auto& group : groups_) {
    std::string source = group + (v1_ ? "/memory.limit_in_bytes" : "/memory.max");
    uint64_t limit = number(text_of(source)).value_or(kNoLimit);
    // In a container, v1 shows the limit of an unmounted ancestor only in memory.stat.
    const bool may_inherit = v1_ && groups_.size() == 1;
    if (limit >= kNoLimit && !may_inherit) continue;
    const std::string stat = text_of(group + "/memory.stat");
    if (const auto above = field(stat, "hierarchical_memory_limit"); above && *above < limit) {
      limit = *above;
      source = group + "/memory.stat";
    }
    if (limit >= kNoLimit) continue;
    const std::string prefix = v1_ ? "total_" : "";
    const uint64_t cache = field(stat, prefix + "active_file").value_or(0) +
                           field(stat, prefix + "inactive_file").value_or(0) +
                           field(stat, "slab_reclaimable").value_or(0);
    const uint64_t charged =
        number(text_of(group + (v1_ ? "/memory.usage_in_bytes" : "/memory.current"))).value_or(0);
    const uint64_t available = limit - std::min(limit, charged - std::min(charged, cache));
    if (!tightest || available < tightest->available) {
      tightest = {.limit = limit, .available = available, .source = source};
    }
  }
  return tightest;
}

std::optional<uint64_t> Headroom::oom_kills() const {
  if (!cgroup()) return field(text_of(root_ + "/proc/vmstat"), "oom_kill");
  for (const auto& group : groups_) {
    const std::string events = text_of(group + (v1_ ? "/memory.oom_control" : "/memory.events"));
    if (const auto kills = field(events, "oom_kill")) return kills;
  }
  return {};
}

void Headroom::require(uint64_t size, uint64_t whole) const {
  const auto check = [&](const char* name, const MemoryLimit& room) {
    // Workers build their next batches in private memory, so a large request needs a large
    // margin. A small one must still pass where memory is tight, as it does on stock torch.
    // Besides, every rank may be one unchecked step ahead.
    const uint64_t margin = std::min({4 * whole, room.limit / 8, kLargestMargin}) +
                            (2 * ranks_ * std::min(whole, kStep));
    if (size > room.available - std::min(room.available, margin)) {
      throw Shortage(name, room.limit, room.available);
    }
  };
  if (const auto room = cgroup()) check("cgroup", *room);
  check("host", host());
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

os::File Headroom::reserved_file(uint64_t size) const {
  os::File file = os::File::in_memory("shmpool-file");
  reserve(file, 0, size, size);
  return file;
}

}  // namespace shmpool
