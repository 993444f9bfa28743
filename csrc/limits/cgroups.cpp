#include "limits/cgroups.h"

#include <algorithm>
#include <optional>
#include <system_error>
#include <utility>

#include "limits/text.h"
#include "os/files.h"
#include "os/os.h"

namespace shmpool {
namespace {

// The kernel writes a cgroup's path from the root of the reader's cgroup namespace: first up as
// many levels as it must, each as "/..", and then down by name.
struct Path {
  explicit Path(std::string text) : down(std::move(text)) {
    for (; (down + "/").starts_with("/../"); ++up) down.erase(0, 3);
    if (down == "/") down.clear();
  }
  std::string down;
  int up = 0;
};

bool lists(const std::string& controllers, const std::string& controller) {
  return ("," + controllers + ",").find("," + controller + ",") != std::string::npos;
}

// mountinfo writes a space or a backslash as three octal digits.
std::string unescaped(std::string path) {
  for (auto at = path.find('\\'); at != std::string::npos; at = path.find('\\', at + 1)) {
    path.replace(at, 4, 1, static_cast<char>(std::stoi(path.substr(at + 1, 3), nullptr, 8)));
  }
  return path;
}

// The cgroup that lists this process, among those at `down` below any directory that is `depth`
// levels under `directory`.
std::optional<std::string> search(const std::string& directory, int depth,
                                  const std::string& down) {
  try {
    if (depth == 0) {
      const std::string members = "\n" + text::of(directory + down + "/cgroup.procs");
      const std::string self = "\n" + std::to_string(os::process_id()) + "\n";
      if (members.find(self) != std::string::npos) return directory + down;
      return {};
    }
    for (const auto& child : os::subdirectories(directory)) {
      if (auto found = search(child, depth - 1, down)) return found;
    }
  } catch (const std::system_error& error) {
    // Other jobs' cgroups come and go, and a threaded one refuses to list its processes.
    text::throw_if_out_of_descriptors(error);
  }
  return {};
}

// The directory of the cgroup at `path`, in a mount that shows the cgroup `top` at `mount_point`.
std::optional<std::string> locate(const Path& path, const Path& top,
                                  const std::string& mount_point) {
  if (top.up == path.up && (path.down + "/").starts_with(top.down + "/")) {
    return mount_point + path.down.substr(top.down.size());
  }
  // A mount from outside our namespace starts above its root, and the names between are hidden.
  if (top.up > path.up && top.down.empty()) return search(mount_point, top.up - path.up, path.down);
  return {};
}

std::vector<std::string> directories_of(const std::string& root, const Path& path, bool v1,
                                        const std::string& controller) {
  std::vector<std::string> longest;
  for (const auto& line : text::split(text::of(root + "/proc/self/mountinfo"), '\n')) {
    const auto fields = text::split(line, ' ');
    const auto dash = std::ranges::find(fields, "-");
    if (dash - fields.begin() < 6 || fields.end() - dash < 4) continue;
    if (v1 ? dash[1] != "cgroup" || !lists(dash[3], controller) : dash[1] != "cgroup2") continue;
    const std::string mount_point = root + unescaped(fields[4]);
    const auto directory = locate(path, Path(unescaped(fields[3])), mount_point);
    if (!directory) continue;
    std::vector<std::string> found{mount_point};
    for (const auto& name : text::split(directory->substr(mount_point.size()), '/')) {
      if (!name.empty()) found.insert(found.begin(), found.front() + "/" + name);
    }
    if (found.size() > longest.size()) longest = std::move(found);
  }
  return longest;
}

}  // namespace

Cgroups Cgroups::of_process(const std::string& root, int pid, const std::string& controller) {
  // A hybrid host lists both hierarchies, and has its controllers on v1.
  bool v1 = false;
  std::string path;
  const std::string file = root + "/proc/" + (pid == 0 ? "self" : std::to_string(pid)) + "/cgroup";
  for (const auto& line : text::split(text::of(file), '\n')) {
    const auto fields = text::split(line, ':');
    if (fields.size() < 3 || v1) continue;
    v1 = lists(fields[1], controller);
    if (v1 || fields[1].empty()) path = line.substr(fields[0].size() + fields[1].size() + 2);
  }
  return {.v1 = v1, .directories = directories_of(root, Path(path), v1, controller)};
}

}  // namespace shmpool
