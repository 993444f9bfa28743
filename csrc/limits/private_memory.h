// How much memory is a process's own. What a fork still shares with its parent is the parent's, so
// that the figures of a job's processes can be added up.
//
// The kernel's answer, in smaps, keeps the process from mapping or unmapping anything while it is
// worked out. Pagemap can be read a few microseconds at a time.
// Locking: none; one thread uses an object.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shmpool {

// It is exact up to 16 GiB of writable mappings, and from a sample beyond. Without pagemap, all of
// the anonymous memory counts. A process that has ended has none.
uint64_t private_bytes(int pid);

// Follows one process in short steps, each of which goes on where the last one stopped.
class PrivateMemory {
 public:
  // `process` is its directory in /proc. A pass reads at most about `most_probes` runs of pages.
  PrivateMemory(std::string process, uint64_t most_probes);

  // Reads for about so many nanoseconds, or to the end of a pass.
  void advance(uint64_t time);
  // As of the last whole pass.
  [[nodiscard]] std::optional<uint64_t> bytes() const { return bytes_; }

 private:
  struct Probe {
    uintptr_t start;
    uint64_t pages;
    double weight;  // the bytes that each of its pages stands for
  };

  void begin_pass();
  void read_probes(uint64_t time);

  std::string process_;
  uint64_t most_probes_;
  std::string parent_;         // empty unless its pages have to be looked at too
  std::vector<Probe> probes_;  // those that this pass has yet to read
  double sum_ = 0;
  std::optional<uint64_t> bytes_;
};

}  // namespace shmpool
