// Finding the directories of a process's cgroup for one controller, and of its ancestors.
// Locking: none.
#pragma once

#include <string>
#include <vector>

namespace shmpool {

struct Cgroups {
  // `root` is where proc/ and sys/ are found. A `pid` of 0 is this process.
  static Cgroups of_process(const std::string& root, int pid, const std::string& controller);

  bool v1 = false;
  std::vector<std::string> directories;  // those that are mounted, innermost first
};

}  // namespace shmpool
